"""Worker processes that take messages from one queue."""

import logging
import threading
from concurrent.futures import Future
from weakref import WeakSet

from flwr.app import Context, Message

from fedweave.engines.process_pool import Crew, WorkerProcess
from fedweave.engines.worker import handle
from fedweave.federation import protocol

TRIES = 2  # at a request that has a process to itself
DIED = "its process ended; is memory short?"

log = logging.getLogger(__name__)


class WorkerPool:
    """A crew that runs the ClientApp."""

    def __init__(self, workers: int, gpus: list[str], streams: int = 1) -> None:
        self._crew = Crew("fedweave.engines.worker", workers, gpus, streams)
        self._opening: tuple[Message, Context] | None = None
        self._warm: WeakSet[WorkerProcess] = WeakSet()
        self.appetite = workers * (streams + 1)
        """The requests to have submitted at a time, so that no worker waits for its next."""
        self.deadline: float | None = None
        """Seconds for each request from when a worker takes it, as if each client had a device."""

    def submit(self, request: Message, context: Context) -> Future[Message]:
        if request.metadata.message_type == protocol.DESCRIBE and self._opening is None:
            self._opening = request, context
        return self._crew.threads.submit(self._run, request, context)

    def close(self) -> None:
        self._crew.close()

    def _run(self, request: Message, context: Context) -> Message:
        with self._crew.idle_worker() as worker:
            failures = 0
            while True:
                process = worker.process
                reply, late = self._ask_in_time(process, request, context)
                if late or self._crew.closed:
                    worker.replace(process)
                    return protocol.refusal(request, protocol.TOO_LATE)
                cause = DIED if reply is None else protocol.worker_failure(reply)
                if reply is not None and cause is None:
                    return reply
                failures += process.streams == 1
                if failures == TRIES:
                    return protocol.refusal(request, f"{protocol.WORKER_FAILED}{cause}")
                if worker.replace(process):
                    fewer = f", with cuda.streams={worker.process.streams}" * (process.streams > 1)
                    log.warning("A worker died, and its work is redone%s: %s", fewer, cause)

    def _ask_in_time(
        self, process: WorkerProcess, request: Message, context: Context
    ) -> tuple[Message | None, bool]:
        """The reply if there was one, and whether the process was stopped for being late."""
        if self.deadline is None:
            return process.ask(request, context), False
        if self._opening and process not in self._warm:
            process.ask(*self._opening)  # starting up and loading data are not the client's time
            self._warm.add(process)
        late = threading.Event()

        def stop_it() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(self.deadline, stop_it)
        timer.start()
        reply = process.ask(request, context)
        timer.cancel()
        timer.join()
        return reply, late.is_set()


class InProcess:
    """Stands in for the pool at `engine.workers=0`, where a debugger can reach the clients."""

    appetite = 1
    deadline: float | None = None  # cannot be kept

    def submit(self, request: Message, context: Context) -> Future[Message]:
        future: Future[Message] = Future()
        future.set_result(handle(request, context))
        return future

    def close(self) -> None:
        """Nothing was started."""
