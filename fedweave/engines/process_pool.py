"""Worker processes, and the pipes to them."""

import itertools
import pickle
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from fedweave.engines.broadcasts import Sender
from fedweave.engines.fork_server import nursery
from fedweave.engines.worker import STREAMS_VARIABLE

EXIT_PATIENCE_SECONDS = 5


class WorkerProcess:
    """Answers through `worker.answer_parent`. Several threads may ask it at a time."""

    def __init__(self, module: str, gpu: str | None, streams: int) -> None:
        self.streams = streams
        variables = {STREAMS_VARIABLE: str(streams)}
        if gpu:
            # With the default of 8 hardware queues, further streams would wait for each other.
            variables |= {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
        self._child = nursery.start(module, variables)
        self._sender, self._sending = Sender(self._child.stdin), threading.Lock()
        self._tickets = itertools.count()
        self._awaited: dict[int, Future[Any]] = {}
        self._has_ended = False
        threading.Thread(target=self._receive, daemon=True).start()

    def ask(self, *arguments: object) -> Any:
        """The reply, or None if the process died."""
        reply: Future[Any] = Future()
        with self._sending:
            if self._has_ended:
                return None
            self._awaited[ticket := next(self._tickets)] = reply
            with suppress(OSError):  # `_receive` finds the process gone too
                self._sender.send((ticket, arguments))
        return reply.result()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._child.process.kill()

    def stop(self) -> None:
        self.kill()
        with self._sending, suppress(OSError):
            self._has_ended = True
            self._child.stdin.close()
        with suppress(psutil.TimeoutExpired):
            self._child.process.wait(EXIT_PATIENCE_SECONDS)

    def _receive(self) -> None:
        try:
            with suppress(OSError, EOFError, pickle.UnpicklingError), self._child.stdout as pipe:
                while True:
                    self._hand_over(*pickle.load(pipe))
        finally:
            self.kill()
            with self._sending:
                self._has_ended = True
            for reply in self._awaited.values():
                reply.set_result(None)

    def _hand_over(self, ticket: int, reply: object) -> None:
        self._awaited.pop(ticket).set_result(reply)


class Worker:
    """A place on a GPU or a core, whose process is replaced when it fails."""

    def __init__(self, module: str, gpu: str | None, streams: int) -> None:
        self._module, self._gpu = module, gpu
        self._lock, self._is_retired = threading.Lock(), False
        self.process = WorkerProcess(module, gpu, streams)

    def replace(self, failed: WorkerProcess) -> bool:
        """False if another thread has done so. Memory may be short, so the streams are halved."""
        with self._lock:
            if self._is_retired or failed is not self.process:
                return False
            failed.stop()
            self.process = WorkerProcess(self._module, self._gpu, max(1, failed.streams // 2))
            return True

    def retire(self) -> None:
        with self._lock:
            self._is_retired = True
            self.process.kill()


class Crew:
    """Workers, and a thread to wait on each of their streams. They take the GPUs in turn."""

    def __init__(self, module: str, size: int, gpus: list[str], streams: int = 1) -> None:
        self._workers = [
            Worker(module, gpus[k % len(gpus)] if gpus else None, streams) for k in range(size)
        ]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers * streams:
            self._idle.put(worker)
        self.threads = ThreadPoolExecutor(size * streams)
        self.closed = False

    @contextmanager
    def idle_worker(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self.closed = True
        for worker in self._workers:
            worker.retire()
        self.threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.process.stop()
