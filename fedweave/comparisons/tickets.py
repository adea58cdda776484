"""Passes a run to a job on another machine, and its outcome back, through a shared folder."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedweave.core.files import replacing, write_text
from fedweave.errors import system_fault
from fedweave.store.run_folder import LOCK_PATIENCE_SECONDS

Work = Callable[[], str]
"""Brings one run to its end, and returns its error or nothing. It can be pickled."""

WAIT_SECONDS = 1.0


class Ticket:
    """Holds one run's work. Of all the jobs that get it, one works at a time."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self._work, self._lock, self._taken, self._outcome = (
            folder / f"{name}.{suffix}" for suffix in ("work", "lock", "taken", "outcome")
        )

    def issue(self, work: Work) -> None:
        for stale in (self._taken, self._outcome):
            stale.unlink(missing_ok=True)
        # The path comes first, since the work may name the user's own modules.
        place = str(Path.cwd()), list(map(os.path.abspath, sys.path))
        with replacing(self._work) as scratch:
            scratch.write_bytes(pickle.dumps(place) + pickle.dumps(work))

    def take(self) -> None:
        """Do the work, unless another job is at it or has done it."""
        self._taken.touch()
        with suppress(Timeout), FileLock(self._lock, LOCK_PATIENCE_SECONDS):
            if self.outcome() is None:
                write_text(self._outcome, self._do_work())

    def _do_work(self) -> str:
        try:
            return self._read_work()()
        except Exception as error:  # or the command would take the job for a killed one
            traceback.print_exc()
            return system_fault(error) or repr(error)

    def _read_work(self) -> Work:
        with self._work.open("rb") as file:
            folder, path = pickle.load(file)
            os.chdir(folder)
            sys.path += [each for each in path if each not in sys.path]
            work: Work = pickle.load(file)
        return work

    @property
    def was_taken(self) -> bool:
        return self._taken.exists()

    def outcome(self) -> str | None:
        """Return the work's error or nothing, and None until it has ended."""
        return self._outcome.read_text("utf-8") if self._outcome.exists() else None

    def wait(self) -> None:
        """Wait until no job is at the work."""
        with FileLock(self._lock).acquire(poll_interval=WAIT_SECONDS):
            pass
