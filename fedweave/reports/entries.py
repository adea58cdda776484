"""The runs of a report: the metrics of each, and its place in the tables."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.groups import group_of
from fedweave.errors import UsageError
from fedweave.files import write_text
from fedweave.reports.statistics import worst_tenth
from fedweave.run_folder import RoundRecord, RunFolder
from fedweave.settings.run import Settings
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
    def settings(self) -> Settings:
        return self.folder.read_settings()

    @cached_property
    def summary(self) -> dict[str, Any]:
        if self.refusal or not self.folder.summary.exists():
            return {"status": "failed" if self.refusal else "missing", "error": self.refusal}
        return RunFolder.open(self.path).read_summary()

    @property
    def finished(self) -> bool:
        return bool(self.summary["status"] == "finished")

    @property
    def has_result(self) -> bool:
        return self.finished and self.summary["accuracy"] is not None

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

    def client_accuracies(self) -> list[float]:
        """In the last round, of the clients that have test data."""
        return [value for value in self.evaluations[-1]["client_accuracy"] if value is not None]

    def _sharing(self) -> dict[str, float]:
        """The mixing weight on other clients, and the share of it within the hidden groups."""
        if self.mixing is None:
            return {}
        peers, scheme = self.mixing.astype(np.float64), self.settings.partition
        np.fill_diagonal(peers, 0)
        found = {"peer_weight": float(peers.sum(axis=1).mean())}
        if peers.sum() and len(scheme.group_sizes) > 1:
            groups = np.array([group_of(at, len(peers), scheme) for at in range(len(peers))])
            found["in_group_share"] = float(peers[groups[:, None] == groups].sum() / peers.sum())
        return found

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The summary and what is derived from the run's other files. Empty without a result."""
        if not self.has_result:
            return {}
        clients = self.client_accuracies()
        spread = {"client_mean": fmean(clients), "worst_tenth": worst_tenth(clients)}
        return self.summary | self._sharing() | spread | {"bytes": self.evaluations[-1]["bytes"]}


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
