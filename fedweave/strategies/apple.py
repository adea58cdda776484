"""APPLE (Luo and Wu, 2022): a client's model is w_i = Σ_j p_ij c_j over everyone's cores.

The client learns its own core c_i and its vector p_i through that mixture. The penalty
λ(round) μ/2 ‖p_i − p₀‖² holds p_i near the clients' shares of the data, and fades out.
The server holds every core, and p_i starts at p₀, so the server can come close to w_i.

Departures from the paper: there is no download budget, so every client sees every core, and traffic
grows with the square of the number of clients. Buffers are not mixed. The authors' cores start
independent, and their fade is exponential. They train for 160 rounds of 5 epochs.

APPLE learns slowly, in the authors' code too. A client's own core has the weight p in its model,
and so does the gradient that reaches the core. The model therefore moves at p² times `train.lr`,
which starts at 1/400 of it with 20 equal clients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from fedweave.core.settings.values import Count, NonNegative
from fedweave.core.tensors import Bundle, Packing, Tensors, pick
from fedweave.strategies.base.bank import ModelBank
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.memory import check_room_for
from fedweave.strategies.base.server import Upload
from fedweave.training.learner import Learner


@dataclass(kw_only=True, eq=False)
class Apple(ModelBank):
    def shared(self) -> tuple[str, ...]:
        return self.layout.parameters

    def check(self, initial: Tensors) -> None:
        why = f"APPLE sends each of {self.clients} clients every client's core"
        check_room_for(self.clients**2, initial, self.shared(), why)

    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]:
        sizes = self.sizes()
        cores = self.models * self.may_train()[:, None]
        # Each core is a part with the model's names, so that it can be compressed as a model.
        parts = {f"core {client}": self.packing.unpack(row) for client, row in enumerate(cores)}
        return [parts | {"peers": {"prior": sizes / sizes.sum()}}] * len(clients)

    def send_for_scoring(self, client: int) -> Bundle:
        return {}

    def update(self, uploads: Sequence[Upload]) -> None:
        self.store(uploads)


@dataclass(frozen=True, kw_only=True)
class AppleClient(ClientHalf):
    vector_lr: NonNegative = 0.001
    mu: NonNegative = 0.1
    fade_rounds: Count = 10

    private = ("vector",)
    needs_sgd = "its vector gets a rate of its own through the size of the gradient"
    needs_classes = False
    obstacle_to_dp_sgd = None

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        prior, me = received["peers"]["prior"], learner.client
        packing = Packing(
            pick(learner.initial, learner.layout.parameters), learner.layout.parameters
        )
        cores = prior.new_empty(len(prior), packing.size)
        for client, row in enumerate(cores):
            packing.pack(received[f"core {client}"], out=row)
        core = cores[me].clone().requires_grad_()
        vector = (_fitted(state["vector"]["p"], cores) if state else prior).clone().requires_grad_()
        fade = (1 + math.cos(math.pi * min(1, (learner.server_round - 1) / self.fade_rounds))) / 2

        def mixture() -> Tensors:
            with learner.in_float32():
                return packing.unpack(vector @ cores + vector[me] * (core - cores[me]))

        def loss(inputs: Tensor, targets: Tensor) -> Tensor:
            penalty = fade * self.mu / 2 * (vector - prior).square().sum()
            return learner.loss(inputs, targets, weights=mixture()) + penalty

        def own_rate_for_vector(name: str, value: Tensor, gradient: Tensor) -> None:
            if name == "vector":  # and no weight decay
                recipe = learner.recipe
                gradient.mul_(self.vector_lr / recipe.lr).sub_(value, alpha=recipe.weight_decay)

        learner.load(state.get("mixture", {}))  # for its buffers, which are never mixed
        learner.fit(
            loss, parameters={"core": core, "vector": vector}, correction=own_rate_for_vector
        )
        learner.load(mixture())
        new_state = {"vector": {"p": vector.detach()}, "mixture": learner.weights()}
        return {"model": packing.unpack(core.detach())}, new_state

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return state.get("mixture", {})


def _fitted(vector: Tensor, cores: Tensor) -> Tensor:
    """Give new peers no weight, and share that of peers who have left among the rest."""
    padded = pad(vector, (0, len(cores) - len(vector)))
    kept = padded * cores.any(dim=1)
    has_lost = (kept.count_nonzero() < vector.count_nonzero()) & (kept.sum() > 0)
    return (kept * vector.sum() / kept.sum()).where(has_lost, padded)
