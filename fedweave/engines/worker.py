"""A process that runs the ClientApp: `python -m fedweave.engines.worker`.

It reads pickled requests from its parent on standard input, and ends when that closes.
"""

import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.app import Context, Message

from fedweave.client_app.app import app
from fedweave.federation import protocol
from fedweave.training.streams import Job, interleave

STREAMS_VARIABLE = "FEDWEAVE_WORKER_STREAMS"


def handle(request: Message, context: Context) -> Message:
    try:
        return app(request, context)
    except Exception as error:
        traceback.print_exc()
        return protocol.refusal(request, f"{type(error).__name__}: {error}")


def answer_parent(work: Callable[..., object]) -> None:
    """Call `work` on each tuple of arguments that the parent sends, and send back the result."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a stray print must not enter the pipe
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    results: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()

    def answer(ticket: int, arguments: tuple[Any, ...]) -> None:
        results.put((ticket, work(*arguments)))

    def listen() -> None:
        jobs.put(partial(answer, *pickle.load(sys.stdin.buffer)))

    def speak() -> None:
        pickle.dump(results.get(), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    for task in (listen, speak):
        threading.Thread(target=_until_parent_ends, args=(task,), daemon=True).start()
    if (streams := int(os.environ.pop(STREAMS_VARIABLE, 1))) > 1:
        interleave(jobs, streams)
    else:
        while job := jobs.get():
            job()


def _until_parent_ends(task: Callable[[], None]) -> None:
    """Runs beside the work, so that the process ends the moment that a pipe does."""
    try:
        while True:
            task()
    except (EOFError, OSError, pickle.UnpicklingError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    answer_parent(handle)
