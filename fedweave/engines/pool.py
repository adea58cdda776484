"""Runs the ClientApp on a process pool: redoes the work of a dead worker, and keeps deadlines."""

import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

from flwr.app import Context, Message

from fedweave.engines.process_pool import ProcessPool, Worker
from fedweave.engines.worker import handle
from fedweave.federation import protocol
from fedweave.federation.mask_messages import MASKS
from fedweave.federation.refusals import WORKER_FAILED, refusal, worker_failure

TRIES = 2  # at a request that has a process to itself
DIED = "its process ended; is memory short?"
# A worker is sent as many requests ahead as it answers in this time, so that it never waits for a
# quick one. A slow one is held back, since another worker may be free sooner.
AHEAD_SECONDS, MOST_AHEAD = 0.03, 8

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    request: Message
    context: Context
    index: int  # of its worker
    reply: Future[Message] = field(default_factory=Future)
    failures: int = 0
    timer: threading.Timer | None = None
    is_late: bool = False


class WorkerPool:
    def __init__(self, workers: int, gpus: list[str], streams: int = 1) -> None:
        self._pool, self._streams = ProcessPool(workers, gpus, streams), streams
        self._handshake: tuple[Message, Context] | None = None
        self._warm: WeakSet[Worker] = WeakSet()
        self._calls: list[set[_Call]] = [set() for _ in range(workers)]
        self.begin(None)

    def begin(self, deadline: float | None) -> None:
        """Start on requests of one kind.

        The deadline counts from when a worker takes a request, as if each client had a device.
        """
        self._deadline, self._began, self._answered = deadline, time.monotonic(), 0
        self._sends_ahead = deadline is None and self._streams == 1

    def room(self, unread: int) -> int:
        """Count the requests to submit now, if the replies to so many have yet to be read."""
        workers, running = len(self._calls), sum(map(len, self._calls))
        places = workers * (self._streams + self._ahead())
        if not unread:  # whatever still runs was given up
            return places
        return max(0, min(places - running, places + workers - unread))

    def submit(self, request: Message, context: Context) -> Future[Message]:
        if request.metadata.message_type == protocol.HANDSHAKE and self._handshake is None:
            self._handshake = request, context
        if MASKS in request.content:
            # A worker that dies loses its burst of replies, and a client masks an upload only once.
            self._sends_ahead = False
        loads = list(map(len, self._calls))
        call = _Call(request, context, loads.index(min(loads)))
        self._calls[call.index].add(call)
        self._start(call)
        return call.reply

    def close(self) -> None:
        self._pool.close()

    def _ahead(self) -> int:
        if not (self._sends_ahead and self._answered):
            return 0
        worked = (time.monotonic() - self._began) * len(self._calls)
        return min(MOST_AHEAD, int(AHEAD_SECONDS * self._answered / worked))

    def _start(self, call: _Call) -> None:
        worker = self._pool.workers[call.index]
        if self._deadline is not None:
            if self._handshake and worker not in self._warm:
                worker.call(handle, *self._handshake)  # loading the data is not the client's time
                self._warm.add(worker)
            # Not a timeout on the reply: a worker that hangs may also block the sending.
            call.timer = threading.Timer(self._deadline, _expire, (call, worker))
            call.timer.daemon = True
            call.timer.start()
        worker.start(partial(self._on_reply, call, worker), handle, call.request, call.context)

    def _on_reply(self, call: _Call, worker: Worker, reply: Message | None) -> None:
        """Finish the call, or start it again. This runs in the thread that reads the worker."""
        try:
            reply = self._final_reply(call, worker, reply)
            if reply is None:
                self._start(call)
                return
        except Exception as error:  # no new worker could be started
            self._calls[call.index].discard(call)
            call.reply.set_exception(error)
            return
        self._answered += 1
        self._calls[call.index].discard(call)
        call.reply.set_result(reply)

    def _final_reply(self, call: _Call, worker: Worker, reply: Message | None) -> Message | None:
        """Replace a worker that failed. Return None if its call is to be made again."""
        if call.timer:
            call.timer.cancel()
            call.timer.join()
        if call.is_late or self._pool.closed:
            self._pool.replace(worker)
            return refusal(call.request, protocol.TOO_LATE)
        cause = DIED if reply is None else worker_failure(reply)
        if cause is None:
            return reply
        if not self._pool.replace(worker):  # it died of an earlier call
            return None
        call.failures += worker.streams == 1
        if call.failures == TRIES:
            return refusal(call.request, f"{WORKER_FAILED}{cause}")
        streams = self._pool.workers[call.index].streams
        fewer = f", with cuda.streams={streams}" if worker.streams > 1 else ""
        log.warning("A worker died, and its work is redone%s: %s", fewer, cause)
        return None


def _expire(call: _Call, worker: Worker) -> None:
    call.is_late = True
    worker.kill()


class InProcess:
    """Stands in for the pool at `engine.workers=0`, where a debugger can reach the clients."""

    def begin(self, deadline: float | None) -> None:
        """Do nothing, since no deadline can be kept."""

    def room(self, unread: int) -> int:
        return int(not unread)

    def submit(self, request: Message, context: Context) -> Future[Message]:
        future: Future[Message] = Future()
        future.set_result(handle(request, context))
        return future

    def close(self) -> None:
        """Nothing was started."""
