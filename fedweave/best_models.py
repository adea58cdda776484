"""Keeps a model of each round that validation may yet select, and moves that one to models/best."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedweave.files import make_durable
from fedweave.run_folder import RunFolder
from fedweave.storage import is_intact, load_facts


@dataclass(frozen=True)
class Candidates:
    run: RunFolder
    last: Path  # where the same model of the last round goes

    def path(self, server_round: int) -> Path:
        return self.run.candidates / self.last.stem / f"{server_round}.safetensors"

    def prune(self, server_round: int, still_needed: Collection[int]) -> None:
        """Later rounds stay: this may be a late answer to a round that is long over."""
        for file in self.path(0).parent.glob("[0-9]*.safetensors"):
            if int(file.stem) < server_round and int(file.stem) not in still_needed:
                file.unlink(missing_ok=True)

    def publish(self, selected: int) -> bool:
        """Tells whether models/best now has this model of that round. It never has another's."""
        best = self.run.best_models / self.last.name
        if is_intact(self.path(selected)):
            best.parent.mkdir(parents=True, exist_ok=True)
            make_durable(self.path(selected))
            self.path(selected).replace(best)
        # A run that was given more rounds may have its model there already.
        if not (is_kept := is_intact(best) and load_facts(best)["round"] == selected):
            best.unlink(missing_ok=True)
        for file in self.path(0).parent.glob("[0-9]*.safetensors"):
            file.unlink(missing_ok=True)
        return is_kept
