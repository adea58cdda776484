"""What runs inside a worker process. It ends as soon as a pipe to its parent closes."""

import os
import pickle
import queue
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from flwr.app import Context, Message

from fedweave.client_app.app import app
from fedweave.federation.refusals import refusal
from fedweave.training.streams import Job, interleave

STREAMS_VARIABLE = "FEDWEAVE_WORKER_STREAMS"
BURST_SECONDS = 0.01

Call = tuple[int, Callable[..., object], tuple[object, ...]]
Result = tuple[int, object]


def handle(request: Message, context: Context) -> Message:
    """Return the ClientApp's reply, which is an error message if it raised."""
    try:
        return app(request, context)
    except Exception as error:
        traceback.print_exc()
        return refusal(request, f"{type(error).__name__}: {error}")


def serve() -> None:
    """Make the calls that arrive on standard input, and send their results to standard output."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a stray print must not enter the pipe

    def receive() -> Call:
        call: Call = pickle.load(sys.stdin.buffer)
        return call

    def send(results: list[Result]) -> None:
        pickle.dump(results, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    if (streams := int(os.environ.pop(STREAMS_VARIABLE, 1))) > 1:
        _serve_streams(receive, send, streams)
    else:
        # One thread does it all, since waking another costs much of a small call.
        threading.Thread(target=_end_with_parent, daemon=True).start()
        _until_parent_ends(lambda: send(_make_some(receive)))


def _serve_streams(
    receive: Callable[[], Call], send: Callable[[list[Result]], None], streams: int
) -> None:
    """Make several calls at a time, while other threads read and write the pipes."""
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    results: queue.SimpleQueue[Result] = queue.SimpleQueue()

    def job(call: Call) -> None:
        results.put(_make(call))

    for task in (lambda: jobs.put(partial(job, receive())), lambda: send([results.get()])):
        threading.Thread(target=_until_parent_ends, args=(task,), daemon=True).start()
    interleave(jobs, streams)


def _make_some(receive: Callable[[], Call]) -> list[Result]:
    """Make a call, and for a moment those that wait behind it.

    The parent reads results in a burst more cheaply, since its code is then in the caches.
    """
    call, end = receive(), time.monotonic() + BURST_SECONDS
    results = [_make(call)]
    while time.monotonic() < end and select.select([sys.stdin], [], [], 0)[0]:
        results.append(_make(receive()))
    return results


def _make(call: Call) -> Result:
    call_id, function, arguments = call
    return call_id, function(*arguments)


def _end_with_parent() -> NoReturn:
    """End the process when its input closes, even in the middle of a call."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    while not hang_up.poll():
        time.sleep(0.1)
    os._exit(0)


def _until_parent_ends(task: Callable[[], None]) -> NoReturn:
    """Repeat `task`, and end the process the moment that a pipe closes."""
    try:
        while True:
            task()
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()
