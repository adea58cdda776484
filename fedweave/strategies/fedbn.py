"""FedBN (Li et al., 2021): everything is averaged but the norm layers, which clients keep."""

import logging
from dataclasses import dataclass

from fedweave.strategies.fedavg import PersonalFedAvg
from fedweave.tensors import Tensors

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class FedBN(PersonalFedAvg):
    def shared(self) -> tuple[str, ...]:
        return tuple(name for name in self.layout.names if name not in self.layout.norms)

    def check(self, initial: Tensors) -> None:
        if not self.layout.norms:
            log.warning(
                "This model has no norm layers, or only frozen ones, so FedBN is FedAvg. "
                "Try model=resnet18 with model.tune=all."
            )
