"""FedAvg (McMahan et al., 2017) averages the clients' models by size: θ ← Σ n_k θ_k / Σ n_k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from fedweave.core.tensors import Bundle, Tensors, average, pick
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import Upload
from fedweave.strategies.base.summing import SummingServer, Total
from fedweave.training.learner import Learner


def average_part(uploads: Sequence[Upload], part: str = "model") -> Tensors:
    """Average one part of the uploads by the clients' numbers of examples."""
    return average((up.returned[part] for up in uploads), [up.examples for up in uploads])


@dataclass(kw_only=True, eq=False)
class FedAvg(SummingServer):
    personal = False
    obstacle_to_privacy: ClassVar[str | None] = None
    broadcast_parts: ClassVar[tuple[str, ...]] = ("model",)

    def initial_state(self) -> Bundle:
        return {"model": pick(self.initial, self.shared())}

    def send(self, client: int) -> Bundle:
        return dict(self.state)

    def apply(self, total: Total) -> None:
        self.state["model"] = total.mean()

    def global_model(self) -> Tensors | None:
        return self.state["model"] if self.shared() == self.layout.names else None


class PersonalFedAvg(FedAvg):
    """Averages as FedAvg does, for methods whose clients make their own models from the result."""

    personal = True


@dataclass(frozen=True, kw_only=True)
class FedAvgClient(ClientHalf):
    needs_classes = False
    obstacle_to_dp_sgd: ClassVar[str | None] = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(received["model"])
        learner.fit()
        return {"model": learner.weights()}, {}

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return received["model"]
