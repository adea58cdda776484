"""Makes simulated clients drop out or send corrupted updates, as `faults.*` asks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedweave.attacks.base import Attack
from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import Settings
from fedweave.core.tensors import Bundle, Tensors
from fedweave.federation.requests import Train
from fedweave.strategies.base.client import ClientHalf
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor


def drops_out(settings: Settings, client: int, request: Train) -> bool:
    stream = random_stream(
        settings.seed, f"drop out {request.attempt}", request.server_round, client
    )
    return stream.random() < settings.faults.dropout


@dataclass(frozen=True, kw_only=True)
class Corrupting(ClientHalf):
    """Trains like `honest`, and then spoils the change that it reports."""

    honest: ClientHalf
    attack: Attack

    def __post_init__(self) -> None:
        for name in ("obstacle_to_dp_sgd", "noises_sums", "trains_alone"):
            object.__setattr__(self, name, getattr(self.honest, name))

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        upload, state = self.honest.train(learner, received, state)
        buffers = set(learner.layout.names) - set(learner.layout.parameters)
        spoiled = {
            part: {
                name: self._spoil(tensor, received.get(part, {}).get(name), learner)
                if tensor.is_floating_point() and name not in buffers and name != "counts"
                else tensor
                for name, tensor in tensors.items()
            }
            for part, tensors in upload.items()
        }
        return spoiled, state

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return self.honest.model(learner, received, state)

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        return self.honest.trained_predictor(learner, received, upload, state)

    def _spoil(self, tensor: Tensor, sent: Tensor | None, learner: Learner) -> Tensor:
        start = (
            sent if sent is not None and sent.shape == tensor.shape else torch.zeros_like(tensor)
        )
        return start + self.attack.corrupt(tensor - start, learner.random)
