"""Defines what the loop, the wire and the scores ask of a task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedweave.core.metrics import TASKS, Metric
from fedweave.core.settings.inputs import TaskName
from fedweave.core.tensors import Tensors

Sums = dict[str, Any]
"""What scores are worked out from: numbers, lists and `Histogram`s, which add up over clients.

"examples" counts the examples that they are of.
"""

Scores = dict[str, Any]
"""Metrics by name, and lists of them for each label or target. NaN where there is no such data."""

OF_EACH_CLIENT = ("accuracy", "auroc", "rmse", "loss")


@dataclass(frozen=True)
class Task(ABC):
    """Says how a network's outputs are trained, read and scored.

    Outputs and targets are as the network sees them. Scores take three steps: a `tally` on the
    device, its `sums` on the host, and the `metrics` of any clients' total.

    >>> task = Labels(outputs=1)
    >>> task.measure(torch.tensor([[2.0], [-1.0]]), torch.tensor([[1.0], [0.0]]))["auroc"]
    1.0
    """

    outputs: int

    name: ClassVar[TaskName]
    has_classes: ClassVar[bool] = False  # each example is of exactly one output
    told: ClassVar[tuple[str, ...]]  # the sums that a client may tell of itself, beside masks
    own_only: ClassVar[tuple[str, ...]] = ("loss",)  # those that only a client's own model has
    masks_hide_details: ClassVar[bool] = False  # their total shows nothing that the server lacks
    chance: ClassVar[float | None] = None  # the baseline's score without details, if it is fixed

    @property
    def metric(self) -> Metric:
        """The main metric."""
        return TASKS[self.name].main

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute a batch's mean loss."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor:
        """Turn outputs into probabilities, or into values in the targets' own unit."""

    @abstractmethod
    def constant(self, targets: Tensor) -> Tensor:
        """Return the outputs of the trivial baseline, which is the best constant for `targets`."""

    @abstractmethod
    def some_targets(self, count: int) -> Tensor:
        """Make up targets, to try a network on."""

    @abstractmethod
    def schema(self, is_detailed: bool) -> Sums:
        """Return the sums of no examples. The details show something of a client's targets."""

    @abstractmethod
    def sums(self, tally: Tensors, is_detailed: bool) -> Sums:
        """Reduce a tally that is on the host to what may leave a client."""

    @abstractmethod
    def metrics(self, sums: Sums) -> Scores:
        """Work out every metric that these sums allow. They may be only some of the schema's."""

    @abstractmethod
    def fault_in(self, sums: Sums) -> str | None:
        """Name what cannot be right in a client's sums, which are shaped as the schema's."""

    def tally(self, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensors:
        """Gather batches of outputs and targets, without waiting for the device.

        "loss" is summed over the examples. It is NaN if some outputs make no answer.
        """
        none = torch.empty(0, self.outputs, device=device)
        parts = zip((none, none), *batches, strict=True)
        outputs, targets = (torch.cat(each).float() for each in parts)
        loss = self.loss(outputs, targets) * len(targets) if len(targets) else none.sum()
        return {"loss": loss, "outputs": outputs, "targets": targets}

    def shared(self, sums: Sums) -> Sums:
        """Keep the sums that models beside a client's own have too."""
        return {name: each for name, each in sums.items() if name not in self.own_only}

    def brief(self, sums: Sums) -> Sums:
        """Keep the sums that a client may tell of itself."""
        return {name: sums[name] for name in ("examples", *self.told) if name in sums}

    def own_metrics(self, sums: Sums) -> Scores:
        """Work out the metrics that are recorded for each client."""
        scores = self.metrics(self.brief(sums))
        return {name: scores[name] for name in OF_EACH_CLIENT if name in scores}

    def baseline(self, train: Tensor, test: Tensor, is_detailed: bool = True) -> Sums:
        """Score the trivial baseline of the `train` targets on the `test` targets."""
        outputs = self.constant(train.cpu()).expand(len(test), -1)
        return self.shared(self._sums_of(outputs, test, is_detailed))

    def measure(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Work out all metrics of these examples, as a run does."""
        return self.metrics(self._sums_of(outputs, targets, is_detailed=True))

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        """Work out only the main metric, as a client does for itself. An AUROC is then exact."""
        sums = self._sums_of(outputs, targets, is_detailed=False)
        return float(self.metrics(sums)[self.metric.name])

    def _sums_of(self, outputs: Tensor, targets: Tensor, is_detailed: bool) -> Sums:
        batch = outputs.detach().cpu(), targets.cpu()
        return self.sums(self.tally([batch], torch.device("cpu")), is_detailed)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def mean_of_known(values: Collection[float]) -> float:
    """Average the values that are not NaN."""
    known = [each for each in values if not math.isnan(each)]
    return ratio(sum(known), len(known))
