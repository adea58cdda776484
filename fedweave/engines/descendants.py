"""Ends all that a process has started. Flower's programs can outlive their parent."""

import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 3


class Descendants:
    """Remembered, since a process whose parent has ended no longer shows as a descendant."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._known: set[psutil.Process] = set()

    def note(self) -> None:
        """To be called often while they run."""
        found: set[psutil.Process] = set()
        for process in [self._root, *filter(_is_alive, self._known)]:
            if process not in found:
                with suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        self._known = found - {self._root}

    def end_all(self) -> None:
        for end in (psutil.Process.terminate, psutil.Process.kill):
            self.note()
            for process in self._known:
                with suppress(psutil.Error):
                    end(process)
            give_up = time.monotonic() + GRACE_SECONDS
            while any(map(_is_alive, self._known)) and time.monotonic() < give_up:
                time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
