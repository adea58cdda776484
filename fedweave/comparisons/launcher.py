"""Hands the runs of a sweep to one of Hydra's launchers, such as submitit's for Slurm."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig

from fedweave.comparisons.tickets import Ticket, Work
from fedweave.conf.compose import CONFIG_DIR
from fedweave.conf.composer import compose_launcher, own_hydra
from fedweave.conf.overrides import count_choices, key_of, value_of
from fedweave.core.files import make_private
from fedweave.errors import UsageError, require_extra

APP = CONFIG_DIR / "launch.yaml"
CHOICE = "hydra/launcher"
KEYS = ("hydra.launcher.", "hydra.sweeper.max_batch_size")
FOLDER = "launcher"
# submitit's own default would end a run at its first time limit.
REQUEUES = "hydra.launcher.max_num_timeout=20"
LAUNCHES = 2  # a job that is killed outright is not requeued by its cluster
LOOK_SECONDS = 1.0
STDERR = 2


@dataclass(frozen=True)
class Launcher:
    name: str
    overrides: tuple[str, ...]  # for Hydra

    def __str__(self) -> str:
        return f"{CHOICE}={self.name}"

    @classmethod
    def take_from(cls, overrides: Sequence[str]) -> tuple[Self | None, list[str]]:
        """Separate the launcher's keys from the other overrides, and check them."""
        own = [each for each in overrides if key_of(each).startswith((CHOICE, *KEYS))]
        others = [each for each in overrides if each not in own]
        *_, name = "basic", *(value_of(each) for each in own if key_of(each) == CHOICE)
        if name == "basic":
            if unused := [key for key in map(key_of, own) if key != CHOICE]:
                raise UsageError(f"{unused[0]} needs a launcher, such as {CHOICE}=submitit_slurm.")
            return None, others
        if name.startswith("submitit"):
            require_extra("submitit", "slurm", f"{CHOICE}={name}")
        if several := [each for each in own if count_choices(each) > 1]:
            raise UsageError(f"{several[0]} gives several values, and all runs share a launcher.")
        own += [each for each in others if key_of(each) == "hydra.searchpath"]
        return cls(name, _completed(own)), others

    def run(self, work: Mapping[str, Work], on_end: Callable[[str, str], None]) -> dict[str, str]:
        """Have a job do each piece of work, which must resume if it is done again.

        The work is named by its run's folder, and all those lie side by side. Return its errors,
        which `on_end` hears as they come.
        """
        make_private(folder := Path(next(iter(work))).with_name(FOLDER))
        tickets = {run: Ticket(folder, Path(run).name) for run in work}
        for run, ticket in tickets.items():
            ticket.issue(work[run])
        print(f"They go to {self}, whose logs are under {folder}.", flush=True)
        progress, reason = _Progress(tickets, on_end), ""
        for launch in range(LAUNCHES):
            if not (left := progress.wait_for_running()):
                break
            if launch:
                print(f"{len(left)} did not end, and will be handed over once more.", flush=True)
            with progress.watching():
                reason = self._launch(left, folder)
            if reason and not any(ticket.was_taken for ticket in left):
                raise UsageError(f"{self} started no run: {reason}")
        lost = f"its job was killed, or still waits. The same command carries on. See {folder}"
        progress.wait_for_running()
        return progress.finish(lost)

    def _launch(self, tickets: Sequence[Ticket], folder: Path) -> str:
        """Wait for the jobs. Return the launcher's error, which leaves other jobs running."""
        names = ",".join(_quoted(ticket.name) for ticket in tickets)
        overrides = [*self.overrides, f"hydra.sweep.dir={_quoted(str(folder))}", f"run={names}"]
        with own_hydra(APP.parent) as hydra, _errors_into(folder / "launcher.err"):
            try:
                hydra.multirun(APP.stem, partial(_take, folder), overrides, False)
            except Exception as error:  # each launcher has errors of its own
                return " ".join(str(error).split()) or repr(error)
        return ""


class _Progress:
    """Follows the tickets, and tells of each run once as it ends."""

    def __init__(self, tickets: Mapping[str, Ticket], on_end: Callable[[str, str], None]) -> None:
        self._open, self._on_end = dict(tickets), on_end
        self._errors: dict[str, str] = {}

    def wait_for_running(self) -> list[Ticket]:
        """Wait for the jobs that are at work, and return the tickets that are still to do."""
        with self.watching():
            for ticket in list(self._open.values()):
                ticket.wait()
        return list(self._open.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        def watch() -> None:
            while not stop.wait(LOOK_SECONDS):
                self._look()

        stop, thread = threading.Event(), threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        self._look()

    def finish(self, error: str) -> dict[str, str]:
        """Give `error` to the runs that have not ended, and return all errors."""
        for run in list(self._open):
            self._end(run, error)
        return self._errors

    def _look(self) -> None:
        for run, ticket in list(self._open.items()):
            if (error := ticket.outcome()) is not None:
                self._end(run, error)

    def _end(self, run: str, error: str) -> None:
        del self._open[run]
        self._errors |= {run: error} if error else {}
        self._on_end(run, error)


@contextmanager
def _errors_into(file: Path) -> Iterator[None]:
    """Keep a launcher's processes off the terminal, where Ctrl-C gives a traceback of each."""
    sys.stderr.flush()
    terminal = os.dup(STDERR)
    try:
        with file.open("ab") as log:
            os.dup2(log.fileno(), STDERR)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(terminal, STDERR)
        os.close(terminal)


def _completed(overrides: list[str]) -> tuple[str, ...]:
    """Refuse what Hydra would, and add the requeues if the launcher has that key."""
    keys = compose_launcher(APP, overrides)
    is_open = keys.get("max_num_timeout") == 0 and key_of(REQUEUES) not in map(key_of, overrides)
    return (*overrides, REQUEUES) if is_open else tuple(overrides)


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def _take(folder: Path, config: DictConfig) -> None:
    Ticket(folder, config.run).take()
