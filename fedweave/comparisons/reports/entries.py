"""Reads the metrics of each run of a report, and records its place in the tables."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.comparisons.reports.metrics import REAL, SIMULATED
from fedweave.comparisons.reports.options import Display
from fedweave.comparisons.reports.statistics import worst_tenth
from fedweave.comparisons.reports.variants import row_name
from fedweave.core.files import write_text
from fedweave.core.metrics import TASKS, TaskMetrics, task_in
from fedweave.core.settings.inputs import PartitionSettings
from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.groups import group_of, transforms_of
from fedweave.errors import DamagedFileError
from fedweave.store.comparisons import COMPARISON
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.store.served_round import RoundChoice, served_round

MANIFEST = "comparison.json"
TRAFFIC = ("bytes_up", "bytes_down", "wire_up", "wire_down")
TOTALS = ("bytes", *TRAFFIC, SIMULATED, REAL)
OF_WHOLE_RUN = (*TOTALS, "epsilon", "seconds")  # whichever round is reported
NO_RESULTS = ("format", "crc32")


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
        return row_name(self.strategy, self.variant)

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

    @cached_property
    def task(self) -> TaskMetrics:
        return task_in(self.summary) or TASKS["classes"]

    @property
    def has_result(self) -> bool:
        return self.finished and self.summary[self.task.main.name] is not None

    @property
    def is_federated(self) -> bool:
        return bool(self.summary.get("federated", True))

    @property
    def scheme(self) -> PartitionSettings | None:
        """How the data was dealt out to the clients, or None if they brought their own."""
        return None if self.settings.dataset.is_on_devices else self.settings.partition

    @property
    def client_images(self) -> dict[str, list[int]]:
        """Each client's number of examples, by split."""
        return dict(self.summary["client_images"])

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        """The clients' names, or none if the clients are drawn anew for each seed."""
        names = tuple(self.summary["client_names"])
        is_drawn = self.scheme is not None and self.scheme.name not in ("natural", "file")
        is_named = names != tuple(map(str, range(len(names))))
        return names if (is_named or not is_drawn) and self.client_images["test"] else ()

    @cached_property
    def rounds(self) -> list[RoundRecord]:
        """The logged rounds, each with the `TOTALS` and the seconds up to its end.

        A total is None unless every round has recorded its part. Only devices have a real time,
        since that of a simulation is its host's.
        """
        records, totals = [], dict.fromkeys((*TRAFFIC, SIMULATED, REAL, "seconds"), 0)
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
            both = {"bytes": totals["bytes_up"] + totals["bytes_down"]}
            scores = record.get(f"client_{self.task.main.name}", ())
            records.append(
                record | self._over_clients(scores) | dict.fromkeys(TOTALS) | totals | both
            )
        return records

    @cached_property
    def evaluations(self) -> list[RoundRecord]:
        return [each for each in self.rounds if each.get(self.task.main.name) is not None]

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
        """Whether it reports that round. A private run never does, even if it kept no models."""
        is_asked = self.round == "best" and "privacy" not in self.summary
        return is_asked and served_round(self.folder).is_best

    @cached_property
    def _record(self) -> RoundRecord:
        number = self.summary["selected_round"] if self.is_at_selected_round else None
        return next((r for r in self.evaluations if r["round"] == number), self.evaluations[-1])

    @cached_property
    def by_client(self) -> list[float | None]:
        """Each client's main score on test data, or None if it has none."""
        return list(self._record[f"client_{self.task.main.name}"])

    @property
    def client_scores(self) -> list[float]:
        return [value for value in self.by_client if value is not None]

    @cached_property
    def subject_sizes(self) -> list[list[int]]:
        """For each client, the number of test examples of each subject. Unknown ones have one."""
        tested = self.client_images["test"] or [0] * len(self.by_client)  # a run may not record it
        return self.folder.read_subject_sizes() or [[1] * n for n in tested]

    @property
    def scored_subject_sizes(self) -> list[list[int]]:
        pairs = zip(self.subject_sizes, self.by_client, strict=True)
        return [sizes for sizes, score in pairs if score is not None]

    def label_shares(self, client: int | None = None) -> list[float]:
        """Return how common each class or label is in training, at one client or at all."""
        which = slice(None) if client is None else slice(client, client + 1)
        held, size = self._positives[which], sum(self.client_images["train"][which])
        return list(np.sum(held, axis=0) / max(1, size))

    @cached_property
    def _positives(self) -> list[list[int]]:
        return self.folder.read_positives()

    def _over_clients(self, scores: Iterable[float | None]) -> dict[str, float]:
        if not (told := [score for score in scores if score is not None]):
            return {}
        return {"client_mean": fmean(told), "worst_tenth": worst_tenth(told, self.task.main.sign)}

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
        """The summary, with the numbers as they were logged by `round`, and the run's totals."""
        if not self.has_result:
            return self.summary if self.finished else {}
        main, summary, last = self.task.main, self.summary, self.evaluations[-1]
        logged = self._logged_by(self._record["round"])
        measured = summary | logged if self.is_at_selected_round else logged | summary
        if number := summary.get("selected_round"):
            measured |= {
                f"selected_{key}": value
                for key, value in self._logged_by(number).items()
                if key.removeprefix("validation_") in self.task.names
            }
        scores = (main.sign * record[main.name] for record in self.evaluations)
        derived = {
            # The summary's bytes on the wire include those after the last round.
            **{key: last[key] and (summary.get(key) or last[key]) for key in TOTALS},
            "seconds": summary.get("seconds"),
            "epsilon": summary.get("privacy", {}).get("epsilon"),
            f"best_test_{main.name}": main.sign * max(scores),
        }
        if summary["scored"] == "global":
            twins = main.name, f"validation_{main.name}"
            derived |= {f"global_{key}": measured[key] for key in twins}
        return measured | self._sharing() | derived

    def _logged_by(self, number: int) -> dict[str, float | None]:
        """Return the latest value of each number, up to this round."""
        items = (item for each in self.rounds if each["round"] <= number for item in each.items())
        return {key: value for key, value in items if value is None or is_number(value)}

    @property
    def numbers(self) -> list[str]:
        """The names that a report can show. The best test round has a key of its own."""
        found = (key for key, value in self.metrics.items() if is_number(value))
        return [key for key in found if key not in NO_RESULTS and not key.startswith("best_test_")]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Manifest:
    """The runs that a comparison's latest command asked for, and how to show them."""

    entries: list[Entry]
    baseline: str | None = None
    target: float | Literal["baseline"] | None = None
    display: Display = field(default_factory=Display)
    tuned_by: str | None = None  # the key `metric`, as the candidates were chosen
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
                Display(metric=content["tuned_by"]).metric,
                entries(content["trials"]),
                Display(round=content["tuned_at"]).round,
                dict(content["defaults"]),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{folder / MANIFEST} is damaged. Run the comparison again."
            ) from error
