"""Keeps the updates that no round has used yet, on disk, so that memory does not grow with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from fedweave.core.tensors import Bundle
from fedweave.federation.state import RunState
from fedweave.store.tensor_files import load_bundle, save_bundle


@dataclass(frozen=True)
class Update:
    """Describes what came of one client's training. Its tensors are in a file."""

    client: int
    started: int  # the round whose model it was sent, which also names its new state
    failure: str | None = None
    examples: int = 0
    loss: float = 0.0
    kept_state: bool = False
    arrival: float = 0.0  # in simulated seconds
    figures: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def all_in(cls, checkpoint: Mapping[str, Any]) -> list[Self]:
        return [cls(**each) for each in checkpoint.get("in_flight", ())]


def files_of(updates: Iterable[Update], folder: Path) -> list[Path]:
    return [_file(folder, each.client, each.started) for each in updates if not each.failure]


def versions_of(updates: Iterable[Update], clients: int) -> list[int]:
    """List the state that each client moves on to with its update, or 0."""
    started = {each.client: each.started for each in updates if each.kept_state}
    return [started.get(client, 0) for client in range(clients)]


class InFlight:
    """Holds the files, and lists those that a simulation's checkpoint depends on."""

    def __init__(self, folder: Path, run: RunState) -> None:
        self._folder, self._run = folder, run
        self.updates: list[Update] = []  # as the latest round left them
        self._committed: set[Path] = set()
        self._committed_versions: list[list[int]] = []

    def keep(self, client: int, started: int, change: Bundle) -> None:
        save_bundle(_file(self._folder, client, started), change, {}, durable=False)

    def load(self, update: Update) -> Bundle:
        return load_bundle(_file(self._folder, update.client, update.started))[0]

    def discard(self, update: Update) -> None:
        if (file := _file(self._folder, update.client, update.started)) not in self._committed:
            file.unlink(missing_ok=True)

    def note(self, updates: Sequence[Update]) -> None:
        """Note what is under way at the end of a round, and have its clients keep their states."""
        self.updates = list(updates)
        now = [versions_of(updates, self._run.strategy.clients)] if updates else []
        self._run.pending_versions = now + self._committed_versions

    # For the checkpoint

    def metadata(self) -> dict[str, Any]:
        return {"in_flight": [asdict(each) for each in self.updates]} if self.updates else {}

    def note_commit(self) -> None:
        before, self._committed = self._committed, set(files_of(self.updates, self._folder))
        for file in before - self._committed:
            file.unlink(missing_ok=True)
        self._committed_versions = self._run.pending_versions[:1] if self.updates else []
        self._run.pending_versions = list(self._committed_versions)

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Go back to the checkpoint's updates, and delete the files of all others."""
        self._committed = set(self._folder.glob("*"))
        self.note(Update.all_in(checkpoint))
        self.note_commit()


def _file(folder: Path, client: int, started: int) -> Path:
    return folder / f"{started}-{client}.safetensors"
