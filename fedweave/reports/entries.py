"""The runs of a report, each with its place in the tables."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.errors import UsageError
from fedweave.files import write_text
from fedweave.run_folder import RoundRecord, RunFolder
from fedweave.storage import FORMAT, check_format

MANIFEST = "comparison.json"


@dataclass(frozen=True)
class Entry:
    path: str
    strategy: str
    seed: int
    axes: dict[str, str] = field(default_factory=dict)  # what sets its table apart
    candidate: str = ""  # the values that it tries, where a strategy is tuned
    refusal: str = ""  # why it was never started

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @cached_property
    def summary(self) -> dict[str, Any]:
        if self.refusal or not self.folder.summary.exists():
            return {"status": "failed" if self.refusal else "missing", "error": self.refusal}
        return RunFolder.open(self.path).read_summary()

    @property
    def finished(self) -> bool:
        return bool(self.summary["status"] == "finished")

    @cached_property
    def evaluations(self) -> list[RoundRecord]:
        """The evaluated rounds, each with `bytes`: all that had travelled by then."""
        records, total = [], 0
        for record in self.folder.read_metrics():
            total += record["bytes_up"] + record["bytes_down"]
            if record.get("accuracy") is not None:
                records.append(record | {"bytes": total})
        return records

    @cached_property
    def mixing(self) -> NDArray[np.floating] | None:
        return self.folder.read_mixing()


@dataclass(frozen=True)
class Manifest:
    """What a comparison consists of. Older runs in its folder are no part of it."""

    entries: list[Entry]
    baseline: str | None = None
    target: float | None = None

    def save(self, folder: Path) -> None:
        runs = [
            asdict(entry) | {"path": Path(entry.path).relative_to(folder).as_posix()}
            for entry in self.entries
        ]
        content = {"format": FORMAT, "baseline": self.baseline, "target": self.target, "runs": runs}
        write_text(folder / MANIFEST, json.dumps(content, indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            check_format(content["format"], folder / MANIFEST)
            entries = [
                Entry(**run | {"path": str(folder / run["path"])}) for run in content["runs"]
            ]
            return cls(entries, content["baseline"], content["target"])
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{folder / MANIFEST} is damaged. Run the comparison again."
            ) from error
