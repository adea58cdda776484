"""A pool of worker processes that can be killed and replaced one by one.

`ProcessPoolExecutor` breaks for good when one worker dies, and gives each one call at a time.
"""

import itertools
import pickle
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from fedweave.engines.broadcasts import Sender
from fedweave.engines.fork_server import fork_server
from fedweave.engines.worker import STREAMS_VARIABLE

EXIT_TIMEOUT_SECONDS = 5

Result = TypeVar("Result")


class Worker:
    """The parent's end of one worker process. Several threads may call it at a time."""

    def __init__(self, index: int, gpu: str | None, streams: int) -> None:
        self.index, self.gpu, self.streams = index, gpu, streams
        variables = {STREAMS_VARIABLE: str(streams)}
        if gpu:
            # With the default of 8 hardware queues, further streams would wait for each other.
            variables |= {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
        self._process, self._stdin, self._stdout = fork_server.fork(variables)
        self._sender, self._sending = Sender(self._stdin), threading.Lock()
        self._call_ids = itertools.count()
        self._pending: dict[int, Callable[[Any], None]] = {}
        threading.Thread(target=self._receive, daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result | None:
        """Call an importable function in the worker. Returns None if the worker died."""
        result: Future[Result | None] = Future()
        self.start(result.set_result, function, *arguments)
        return result.result()

    def start(
        self, then: Callable[[Any], None], function: Callable[..., object], *arguments: object
    ) -> None:
        """Send a call, and have `then` take its result, or None if the worker dies.

        No further result is read until `then` returns, so it must not call this worker.
        """
        with self._sending:
            if not self._stdin.closed:
                self._pending[call_id := next(self._call_ids)] = then
                with suppress(OSError):  # `_receive` finds the process gone too
                    self._sender.send((call_id, function, arguments))
                return
        then(None)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        with self._sending, suppress(OSError):
            self._stdin.close()

    def stop(self) -> None:
        """Kill it, and wait until its memory is free."""
        self.kill()
        with suppress(psutil.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)

    def _receive(self) -> None:
        try:
            with suppress(OSError, EOFError, pickle.UnpicklingError), self._stdout:
                while True:
                    self._resolve(pickle.load(self._stdout))
        finally:
            self.kill()
            self._resolve([(call_id, None) for call_id in self._pending])

    def _resolve(self, results: list[tuple[int, Any]]) -> None:
        for call_id, result in results:
            self._pending.pop(call_id)(result)


class ProcessPool:
    """Holds workers that take the GPUs in turn."""

    def __init__(self, size: int, gpus: list[str], streams: int = 1) -> None:
        self.workers = [
            Worker(index, gpus[index % len(gpus)] if gpus else None, streams)
            for index in range(size)
        ]
        self.closed = False
        self._locks = [threading.Lock() for _ in self.workers]
        self._threads = ThreadPoolExecutor(size)
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(size):
            self._idle.put(index)

    def submit(self, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Run `task(worker, *arguments)` in a thread, once some worker has no other task."""
        return self._threads.submit(self._run, task, arguments)

    def replace(self, failed: Worker) -> bool:
        """Replace a worker, unless another thread has. Memory may be short: halve its streams."""
        with self._locks[failed.index]:
            if self.closed or self.workers[failed.index] is not failed:
                return False
            failed.stop()  # under the lock, so that True goes to the thread that met the cause
            streams = max(1, failed.streams // 2)
            self.workers[failed.index] = Worker(failed.index, failed.gpu, streams)
            return True

    def close(self) -> None:
        self.closed = True
        for index, lock in enumerate(self._locks):
            with lock:
                self.workers[index].kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.stop()

    def _run(self, task: Callable[..., Result], arguments: tuple[object, ...]) -> Result:
        index = self._idle.get()
        try:
            return task(self.workers[index], *arguments)
        finally:
            self._idle.put(index)
