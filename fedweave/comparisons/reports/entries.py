"""Reads the metrics of each run of a report, and records its place in the tables."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.comparisons.reports.metrics import METRICS, MetricName
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.statistics import worst_tenth
from fedweave.comparisons.reports.variants import VARIANT
from fedweave.core.files import write_text
from fedweave.core.settings.inputs import PartitionSettings
from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.groups import group_of, transforms_of
from fedweave.errors import DamagedFileError
from fedweave.store.comparisons import COMPARISON
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.store.served_round import RoundChoice, served_round

MANIFEST = "comparison.json"
ACCURACIES = ("accuracy", "validation_accuracy")
OF_A_ROUND = {key for metric in METRICS.values() for key in (metric.key, metric.validation)}
SIMULATED, REAL = "simulated_seconds", "real_seconds"
TRAFFIC = ("bytes_up", "bytes_down", "wire_up", "wire_down")
TOTALS = ("bytes", *TRAFFIC, SIMULATED, REAL)


@dataclass(frozen=True)
class Entry:
    path: str
    strategy: str
    seed: int
    axes: dict[str, str] = field(default_factory=dict)  # what sets its table apart
    candidate: str = ""  # the values that it tries, where a strategy is tuned
    refusal: str = ""  # why it was never started
    fold: int | None = None  # if it is pooled with the other folds of its seed
    round: RoundChoice = "best"  # which its metrics are of
    variant: str = ""  # its values of the axes that are shown as rows

    @property
    def row(self) -> str:
        """The name of its row."""
        joint = "," if VARIANT in self.strategy else VARIANT
        return f"{self.strategy}{joint}{self.variant}" if self.variant else self.strategy

    def at(self, round: RoundChoice) -> Self:
        return self if round == self.round else replace(self, round=round)

    @property
    def contest(self) -> object:
        """A key that the runs share among which a candidate is chosen.

        Each fold chooses for itself, since it tests on what the others validate with.
        """
        return *self.axes.items(), self.strategy, self.fold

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

    @property
    def is_federated(self) -> bool:
        return bool(self.summary.get("federated", True))

    @property
    def scheme(self) -> PartitionSettings | None:
        """How the data was dealt out to the clients, or None if they brought their own."""
        return None if self.settings.dataset.is_on_devices else self.settings.partition

    @property
    def client_images(self) -> dict[str, list[int]]:
        """Each client's number of images, by split."""
        return dict(self.summary["client_images"])

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        """The clients' names, or none if the clients are drawn anew for each seed."""
        names = tuple(self.summary["client_names"])
        is_drawn = self.scheme is not None and self.scheme.name not in ("natural", "file")
        is_named = names != tuple(map(str, range(len(names))))
        return names if (is_named or not is_drawn) and self.client_images["test"] else ()

    @cached_property
    def evaluations(self) -> list[RoundRecord]:
        """The evaluated rounds, each with the `TOTALS` up to its end.

        A total is None unless every round has recorded its part. Only devices have a real time,
        since that of a simulation is its host's.
        """
        records, totals = [], dict.fromkeys((*TRAFFIC, SIMULATED, REAL), 0)
        if not self.settings.dataset.is_on_devices:
            del totals[REAL]
        if not self.is_federated:  # no clients train, so the clock says nothing
            del totals[SIMULATED]
        for record in self.folder.read_metrics():
            parts: RoundRecord = record | {REAL: record.get("seconds")}
            parts |= {} if self.is_federated else {"bytes_up": 0, "bytes_down": 0}
            totals = {
                key: parts[key] + (0 if key == SIMULATED else total)  # which is logged as a total
                for key, total in totals.items()
                if parts.get(key) is not None
            }
            if record.get("accuracy") is not None:
                both = {"bytes": totals["bytes_up"] + totals["bytes_down"]}
                records.append(record | dict.fromkeys(TOTALS) | totals | both)
        return records

    @cached_property
    def mixing(self) -> NDArray[np.floating] | None:
        return self.folder.read_mixing()

    @cached_property
    def similarity(self) -> NDArray[np.floating] | None:
        """Under graded rotation, the cosine of the angle between each two clients' views."""
        views = transforms_of(self.settings.partition, self.settings.clients)
        angles = np.radians([view.degrees for view in views if view.degrees is not None])
        return np.cos(angles[:, None] - angles) if angles.any() else None

    @cached_property
    def is_at_selected_round(self) -> bool:
        return self.round == "best" and served_round(self.folder).is_best

    @cached_property
    def _record(self) -> RoundRecord:
        number = self.summary["selected_round"] if self.is_at_selected_round else None
        return next((r for r in self.evaluations if r["round"] == number), self.evaluations[-1])

    @cached_property
    def by_client(self) -> list[float | None]:
        """Each client's test accuracy, or None if it has none."""
        return list(self._record["client_accuracy"])

    def client_accuracies(self) -> list[float]:
        return [value for value in self.by_client if value is not None]

    @cached_property
    def subject_sizes(self) -> list[list[int]]:
        """For each client, the number of test images of each subject. Unknown ones have one."""
        tested = self.client_images["test"] or [0] * len(self.by_client)  # a run may not record it
        return self.folder.read_subject_sizes() or [[1] * n for n in tested]

    @property
    def scored_subject_sizes(self) -> list[list[int]]:
        pairs = zip(self.subject_sizes, self.by_client, strict=True)
        return [sizes for sizes, accuracy in pairs if accuracy is not None]

    def _spread_over_clients(self) -> dict[str, float]:
        clients = self.client_accuracies()
        return (
            {"client_mean": fmean(clients), "worst_tenth": worst_tenth(clients)} if clients else {}
        )

    def _sharing(self) -> dict[str, float]:
        """Measure the mixing weight on other clients, and how well it follows the true shift."""
        if self.mixing is None:
            return {}
        peers, scheme = self.mixing.astype(np.float64), self.settings.partition
        np.fill_diagonal(peers, 0)
        found = {"peer_weight": float(peers.sum(axis=1).mean())}
        if peers.sum() and len(scheme.group_sizes) > 1:
            groups = np.array([group_of(at, len(peers), scheme) for at in range(len(peers))])
            found["in_group_share"] = float(peers[groups[:, None] == groups].sum() / peers.sum())
        if self.similarity is not None:
            pairs = ~np.eye(len(peers), dtype=bool)
            weights, truth = peers[pairs], self.similarity[pairs]
            if min(weights.std(), truth.std()) > 1e-6:  # or else there is no correlation
                found["similarity_correlation"] = float(np.corrcoef(weights, truth)[0, 1])
        return found

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The summary with the metrics of `round`, and what follows from the run's other files."""
        if not self.has_result:
            return self.summary if self.finished else {}
        rounds, measured = self.evaluations, dict(self.summary)
        if self.is_at_selected_round:
            measured |= {key: self._record[key] for key in self._record if key in OF_A_ROUND}
        validated = (each.get("validation_accuracy") for each in rounds if "unscored" not in each)
        derived = {
            **self._spread_over_clients(),
            # The summary's bytes on the wire include those after the last round.
            **{key: rounds[-1][key] and (measured.get(key) or rounds[-1][key]) for key in TOTALS},
            "epsilon": self.summary.get("privacy", {}).get("epsilon"),
            "best_test_accuracy": max(record["accuracy"] for record in rounds),
            "best_validation_accuracy": max(filter(None, validated), default=None),
        }
        if self.summary["scored"] == "global":
            derived |= {f"global_{key}": measured[key] for key in ACCURACIES}
        return measured | self._sharing() | derived


@dataclass(frozen=True)
class Manifest:
    """The runs that a comparison's latest command asked for, and how to show them."""

    entries: list[Entry]
    baseline: str | None = None
    target: float | Literal["baseline"] | None = None
    display: Display = field(default_factory=Display)
    tuned_by: MetricName = "accuracy"
    trials: list[Entry] = field(default_factory=list)  # which choose among a row's candidates
    tuned_at: RoundChoice = "best"
    defaults: dict[str, Any] = field(default_factory=dict)  # of options, as it first took them

    def save(self, folder: Path) -> None:
        def listed(entries: list[Entry]) -> list[dict[str, Any]]:
            return [
                {
                    key: value
                    for key, value in asdict(entry).items()
                    if key not in ("round", "variant")
                }
                | {"path": Path(entry.path).relative_to(folder).as_posix()}
                for entry in entries
            ]

        content = {
            "baseline": self.baseline,
            "target": self.target,
            "display": self.display.model_dump(),
            "tuned_by": self.tuned_by,
            "tuned_at": self.tuned_at,
            "defaults": self.defaults,
            "runs": listed(self.entries),
            "trials": listed(self.trials),
        }
        write_text(folder / MANIFEST, json.dumps(COMPARISON.stamp(content), indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> Self:
        def entries(runs: list[Any]) -> list[Entry]:
            return [Entry(**run | {"path": str(folder / run["path"])}) for run in runs]

        try:
            file = folder / MANIFEST
            content = COMPARISON.upgrade(dict(json.loads(file.read_bytes())), file)
            return cls(
                entries(content["runs"]),
                content["baseline"],
                content["target"],
                Display(**content["display"]),
                METRICS[content["tuned_by"]].key,
                entries(content["trials"]),
                Display(round=content["tuned_at"]).round,
                dict(content["defaults"]),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{folder / MANIFEST} is damaged. Run the comparison again."
            ) from error
