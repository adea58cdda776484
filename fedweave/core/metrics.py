"""Names every metric, and says how it is written, which way is better, and which task has it.

A record's key is `[MODEL_][validation_]NAME`, such as `global_validation_rmse`. With `client_` in
front it is a list over the clients, and with `selected_` it is that of the selected round.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedweave.core.settings.inputs import TaskName

WITHOUT_COPIES = "_without_copies"  # ends the name of a score on the test examples that are new
AUROC_MARGIN = "auroc_margin"  # in a record whose AUROC is pooled: how far bins may have moved it


@dataclass(frozen=True)
class Metric:
    name: str
    label: str  # as it stands inside a sentence
    sign: Literal[1, -1]  # +1 if a higher value is better, and −1 if a lower one is
    unit: Literal["%", "target", ""] = ""  # a share that is shown in percent; the targets' own
    decimals: int | None = 3  # as shown; None for four significant digits

    def show(self, value: float) -> str:
        """Write a value for a reader, as in "81.3%", "0.912", "10.17" or "52,310"."""
        if self.unit == "%":
            return f"{value:.{self.decimals}%}"
        if self.decimals is not None:
            return f"{value:.{self.decimals}f}"
        return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:#.4g}"

    def describe(self, value: float) -> str:
        return f"{self.label} {self.show(value)}"

    def gain(self, value: float, over: float) -> float:
        """Return how much better `value` is than `over`. It is negative if it is worse."""
        return self.sign * (value - over)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", +1, "%", 1),
        Metric("balanced_accuracy", "balanced accuracy", +1, "%", 1),
        Metric("macro_f1", "macro F1", +1, "%", 1),
        Metric("calibration_error", "calibration error", -1),
        Metric("auroc", "AUROC", +1),
        Metric("within_auroc", "AUROC within clients", +1),
        Metric("rmse", "RMSE", -1, "target", None),
        Metric("mae", "MAE", -1, "target", None),
        Metric("r2", "R²", +1),
        Metric("loss", "loss", -1),
        Metric("attack_success", "attack success", -1, "%", 1),
    )
}


@dataclass(frozen=True)
class TaskMetrics:
    """Lists a task's metrics, and words its trivial baseline."""

    task: TaskName
    names: tuple[str, ...]  # the main one first; a run may lack any other
    selects_by: tuple[str, ...]  # a round counts as the worst of these that it has, or by its loss
    beside: tuple[str, ...]  # those that a run's closing lines give beside the main one
    baseline: str
    output: str  # what one of the network's outputs stands for

    @property
    def main(self) -> Metric:
        return METRICS[self.names[0]]


TASKS: dict[str, TaskMetrics] = {
    each.task: each
    for each in (
        # Where one of two classes is rare, never naming it is accurate, and only the AUROC is low.
        TaskMetrics(
            "classes",
            (
                *("accuracy", "balanced_accuracy", "macro_f1", "calibration_error", "loss"),
                *("auroc", "within_auroc"),
            ),
            ("accuracy", "auroc"),
            ("auroc",),
            "naming each client's commonest class",
            "class",
        ),
        TaskMetrics(
            "labels",
            ("auroc", "within_auroc", "macro_f1", "loss"),
            ("auroc",),
            ("macro_f1", "within_auroc"),
            "predicting how common each label is at each client",
            "label",
        ),
        # The loss is of scaled targets, so that one in millions does not drown the others.
        TaskMetrics(
            "regression",
            ("rmse", "mae", "r2", "loss"),
            ("loss",),
            ("mae", "r2"),
            "predicting each client's training mean",
            "target",
        ),
    )
}


def task_in(record: Mapping[str, Any]) -> TaskMetrics | None:
    """Find the task of a round's record or of a summary, or None if it holds no scores."""
    found = (
        task
        for task in TASKS.values()
        for prefix in ("", "validation_")
        if prefix + task.names[0] in record
    )
    return next(found, None)


def metric_of(key: str) -> Metric | None:
    """Find the metric in a key such as `selected_global_validation_rmse`."""
    words = key.removesuffix(WITHOUT_COPIES).replace("validation_", "").split("_")
    endings = ("_".join(words[start:]) for start in range(len(words)))
    return next((METRICS[each] for each in endings if each in METRICS), None)


def clients_that_told(record: Mapping[str, Any], prefix: str = "") -> list[int]:
    """List the clients whose own test score a record has, or with "validation_" that score."""
    # A client has no AUROC if each label has one value there, but it always has a loss.
    told = record.get(f"client_{prefix}accuracy") or record.get(f"client_{prefix}loss", ())
    return [client for client, score in enumerate(told) if score is not None]
