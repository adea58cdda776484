"""Starts worker processes by forking one that has already imported torch and Flower.

Workers then start at once and share those libraries' memory. The run's own process cannot be the
one to fork, since it may have threads or a CUDA context; `multiprocessing` has a fork server, but
its children rerun the user's script.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import psutil

from fedweave.core.startup import importing_torch
from fedweave.errors import RunError

# Training frees and allocates the same buffers at every step. Keeping them saves the page faults.
ALLOCATOR = f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}"
PIPE_BYTES = 2**20  # asked of the system, so that a few small models fit


def child_environment() -> dict[str, str]:
    """Make an environment in which a child can import all that this process can."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {"GLIBC_TUNABLES": ALLOCATOR} | dict(os.environ) | {"PYTHONPATH": path}


class ForkServer:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def warm_up(self) -> None:
        """Have the imports begin. Returns at once."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=child_environment(),
                    start_new_session=True,  # Ctrl-C is for the parent
                )

    def fork(self, variables: dict[str, str]) -> tuple[psutil.Process, IO[bytes], IO[bytes]]:
        """Start a worker with these further variables. Returns it, its input and its output."""
        (their_input, our_output), (our_input, their_output) = _pipe(), _pipe()
        with self._lock:
            self.warm_up()
            try:
                socket.send_fds(self._socket, [b"."], [their_input, their_output, 2])
            finally:
                os.close(their_input)
                os.close(their_output)
        stdin, stdout = os.fdopen(our_output, "wb"), os.fdopen(our_input, "rb")
        try:
            pid = pickle.load(stdout)
            pickle.dump((child_environment() | variables, os.getcwd()), stdin)  # noqa: PTH109
            stdin.flush()
            return psutil.Process(pid), stdin, stdout
        except (EOFError, OSError, psutil.Error) as error:
            raise RunError("A worker process could not be started; is memory short?") from error


fork_server = ForkServer()


def _pipe() -> tuple[int, int]:
    """Make a pipe out of two sockets, which move large messages a third quicker than `os.pipe`."""
    reading, writing = socket.socketpair()
    with suppress(OSError):
        writing.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIPE_BYTES)
    for end in (reading, writing):
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` has been told
    return reading.detach(), writing.detach()


def _fork_on_request() -> None:
    """Fork for each request, and return in the child, with the sent descriptors as stdio."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # ended children leave no zombies
    with socket.socket(fileno=os.dup(0)) as requests:
        while streams := socket.recv_fds(requests, 1, 3)[1]:
            is_child = os.fork() == 0
            for number, stream in enumerate(streams):
                if is_child:
                    os.dup2(stream, number)
                os.close(stream)
            if is_child:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return
    os._exit(0)


def _adopt_environment(module: str) -> None:
    """Take on the parent's variables, import path and folder as they are now."""
    os.write(1, pickle.dumps(os.getpid()))
    try:
        with open(0, "rb", buffering=0, closefd=False) as unbuffered:
            environment, folder = pickle.load(unbuffered)
    except (EOFError, ConnectionError):  # the parent is gone
        os._exit(0)
    os.chdir(folder)
    if sys.platform != "linux":  # macOS's system libraries do not survive a fork
        os.execve(sys.executable, [sys.executable, "-P", "-m", module], environment)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = environment["PYTHONPATH"].split(os.pathsep)


if __name__ == "__main__":
    with importing_torch():
        from fedweave.engines import worker
    _fork_on_request()
    _adopt_environment(worker.__name__)
    worker.serve()
