"""Keeps track of a device's runs, and of which one's model is in service.

The link `runs/latest` is the one commit point. `runs/served.json` lists the runs that have been
in service, and the link's place in that list says what a rollback returns to.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from fedweave.core.files import link_or_copy, locked, replacing
from fedweave.core.settings.values import Section, suggest
from fedweave.errors import DamagedFileError, UsageError
from fedweave.store.documents import Document
from fedweave.store.formats import DEVICE
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.splits import SPLIT_FILE
from fedweave.store.tensor_files import is_intact

NOTE_FILE = "run.json"
LOCK_PATIENCE_SECONDS = 60

Verdict = Literal["promoted", "worse", "unjudged"]


class Decision(Section):
    verdict: Verdict
    reason: str
    round: int  # the run's last
    time: str
    images: int  # or other examples, that it was validated on
    right: int | None = None  # of those, under classes
    metric: str = "accuracy"
    score: float | None = None  # under other tasks, if the examples give one


class RunNote(Document):
    """Holds what a device knows of a run, beside its tensors."""

    format: ClassVar = DEVICE

    settings: dict[str, JsonValue] = Field(default_factory=dict)
    init: str | None = None
    is_under_way: bool = False  # it has begun or gone on, and its end has not been heard of
    decision: Decision | None = None


class Served(Document):
    format: ClassVar = DEVICE

    runs: list[str] = Field(default_factory=list)


class Service:
    """Reads and moves `runs/latest`. Whoever changes anything must hold `locked()`."""

    def __init__(self, runs: Path) -> None:
        self.runs, self.link, self._served = runs, runs / "latest", runs / "served.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        busy = UsageError("The device is deciding on a model just now. Try again in a minute.")
        with locked(self.runs / ".lock", busy, LOCK_PATIENCE_SECONDS):
            if self.link.is_dir() and not self.link.is_symlink():  # as `scp -r` leaves it
                self._point_at(self.link.rename(self._unused("0-copied")).name)
            yield

    def names(self) -> list[str]:
        """List the runs, in the order in which they began."""
        return sorted(each.name for each in self.runs.glob("[0-9]*") if each.is_dir())

    def find(self, typed: str) -> str:
        """Return the run that a user means by its name, or by its folder."""
        names, path = self.names(), Path(typed).resolve()
        if (name := path.name if path.parent == self.runs.resolve() else typed) not in names:
            raise UsageError(
                f"This device has no run {typed!r}.{suggest(typed, names)} "
                "`fedweave deploy models` lists them."
            )
        return name

    def model(self, name: str) -> Path | None:
        """Find the file that `fedweave predict` would take from this run."""
        served = served_round(RunFolder(self.runs / name))
        return next(map(served.client_model, served.personal_clients()), None)

    def note(self, name: str) -> RunNote:
        return RunNote.read(self.runs / name / NOTE_FILE)

    def update_note(self, name: str, **changes: object) -> None:
        if (updated := (note := self.note(name)).model_copy(update=changes)) != note:
            updated.write(self.runs / name / NOTE_FILE)

    def in_service(self) -> str | None:
        if not self.link.is_dir():
            return None
        target = self.link.resolve()
        return target.name if target.parent == self.runs.resolve() else str(target)

    def previous(self) -> str | None:
        """Return the run that a rollback goes to."""
        others = [each for each in self._history() if each != self.in_service()]
        return next(filter(self.model, reversed(others)), None)

    def rolled_back_from(self) -> str | None:
        """Return the run that the latest rollback left, unless another has been served since."""
        current, runs = self.in_service(), Served.read(self._served).runs
        return runs[-1] if current in runs[:-1] else None

    def serve(self, name: str) -> None:
        self._check_model(name)
        if name == self.in_service():
            return
        Served(runs=[*(each for each in self._history() if each != name), name]).write(self._served)
        self._point_at(name)

    def roll_back(self) -> str:
        if not (name := self.previous()):
            raise UsageError(
                "This device has no model that was in service before. `fedweave deploy models` "
                "lists the others, and `fedweave deploy promote RUN` takes one."
            )
        self._check_model(name)
        Served(runs=self._history()).write(self._served)
        self._point_at(name)
        return name

    def set_aside(self, name: str) -> None:
        """Keep the model of a run that goes on, if it has served, in a folder of its own."""
        if name not in (history := self._history()) or not self.model(name):
            return
        run, scratch = self.runs / name, self.runs / ".incomplete"
        shutil.rmtree(scratch, ignore_errors=True)
        for file in (*run.glob("models/**/*.safetensors"), *run.glob(SPLIT_FILE)):
            link_or_copy(file, scratch / file.relative_to(run))
        note = self.note(name).model_copy(update={"is_under_way": False, "init": None})
        note.write(scratch / NOTE_FILE)
        # No server can give a run a name with a dot.
        kept = scratch.rename(self._unused(f"{name}.{note.decision.round if note.decision else 0}"))
        history.insert(history.index(name), kept.name)
        history += filter(None, [self.rolled_back_from()])
        Served(runs=history).write(self._served)
        if self.in_service() == name:
            self._point_at(kept.name)
        Served(runs=[each for each in history if each != name]).write(self._served)

    def _history(self) -> list[str]:
        """List the runs that were in service, up to the one that is."""
        current, runs = self.in_service(), Served.read(self._served).runs
        if current and not self._served.exists():  # as a release left it, which served every run
            runs = self.names()
        before = runs[: runs.index(current)] if current in runs else runs
        return [*before, current] if current else before

    def _check_model(self, name: str) -> None:
        if not (file := self.model(name)):
            raise UsageError(f"{self.runs / name} has no model: it is unfinished, or was pruned.")
        if not is_intact(file):
            raise DamagedFileError(f"{file} is damaged, so it is not put into service.")

    def _unused(self, name: str) -> Path:
        return self._unused(f"{name}+") if (self.runs / name).exists() else self.runs / name

    def _point_at(self, name: str) -> None:
        with replacing(self.link, durable=False) as link:
            link.symlink_to(name)
