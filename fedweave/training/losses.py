"""The cross-entropy and its usual additions, as a value that a step can look into."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from fedweave.models.network import Network


@dataclass(frozen=True, eq=False)
class SoftmaxLoss:
    """CE(head(dropout(features)) + offset) + penalty · ‖the batch's mean features‖²."""

    network: Network
    offset: Tensor | None = None  # a constant for each class
    dropout: float = 0.0
    penalty: float = 0.0

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.network.body(images)
        scores = self.network.head(functional.dropout(features, self.dropout))
        if self.offset is not None:
            scores = scores + self.offset
        fit = functional.cross_entropy(scores, labels)
        if self.penalty:
            fit = fit + self.penalty * features.float().mean(dim=0).square().sum()
        return fit
