"""The task's loss and its usual additions, as a value that a step can look into."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fedweave.models.network import Network
from fedweave.training.tasks import Classes, Task


@dataclass(frozen=True, eq=False)
class SoftmaxLoss:
    """loss(head(dropout(features)) + offset) + penalty · ‖the batch's mean features‖²."""

    network: Network
    offset: Tensor | None = None  # a constant for each output
    dropout: float = 0.0
    penalty: float = 0.0
    task: Task | None = None  # without one, the loss is the cross-entropy

    @property
    def is_cross_entropy(self) -> bool:
        return self.task is None or type(self.task) is Classes

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        features = self.network.body(inputs)
        scores = self.network.head(functional.dropout(features, self.dropout))
        if self.offset is not None:
            scores = scores + self.offset
        fit = (self.task.loss if self.task else functional.cross_entropy)(scores, targets)
        if self.penalty:
            fit = fit + self.penalty * features.float().mean(dim=0).square().sum()
        return fit
