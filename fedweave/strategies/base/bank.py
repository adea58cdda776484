"""Defines the base of the methods whose server keeps every client's latest model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedweave.core.tensors import (
    STRETCH,
    Bundle,
    Packing,
    Tensors,
    inner_products,
    large_matrix,
    pick,
)
from fedweave.strategies.base.memory import check_room_for
from fedweave.strategies.base.server import ServerHalf, Upload
from fedweave.training.threads import on_all_cores


@dataclass(kw_only=True, eq=False)
class ModelBank(ServerHalf):
    """Keeps every client's latest model, and mixes them.

    The row of a client without training examples stays the initial model for good, so a method
    keeps it out of the others' mixes with `may_train`.
    """

    obstacle_to_privacy = (
        "its server keeps each client's own model and passes it on, where the noise only hides "
        "a client in a sum"
    )

    def check(self, initial: Tensors) -> None:
        why = f"{type(self).__name__} keeps a model for each of {self.clients} clients"
        check_room_for(self.clients, initial, self.shared(), why)

    def initial_state(self) -> Bundle:
        return {"bank": {"models": self.packing.pack(self.initial).repeat(self.clients, 1)}}

    @property
    def models(self) -> Tensor:
        """Return a row per client: its latest upload, or the initial model before the first."""
        return self.state["bank"]["models"]

    @cached_property
    def packing(self) -> Packing:
        return Packing(pick(self.initial, self.shared()), self.layout.parameters)

    def send_to_newcomer(self) -> Bundle:
        """Return the mean of the models that have been trained, weighted by the clients' sizes."""
        initial = self.packing.pack(self.initial)
        is_trained = torch.tensor([not row.equal(initial) for row in self.models])
        sizes = self.sizes() * is_trained
        return self.mix(sizes[None] / sizes.sum())[0] if sizes.any() else {}

    def forget(self, client: int) -> None:
        """Move each mix's weight on this client to its own model, so that no mix shrinks."""
        if (weights := self.mixing()) is not None:
            weights.diagonal().add_(weights[:, client].clone())

    def welcome(self, clients: Sequence[int]) -> None:
        if clients and (mean := self.send_to_newcomer()):
            self.models[list(clients)] = self.packing.pack(mean["model"])

    def mix(self, weights: Tensor) -> list[Bundle]:
        """Mix the models once for each row of weights."""
        rows = large_matrix(len(weights), self.packing.size)
        stretches = zip(self.models.split(STRETCH, 1), rows.split(STRETCH, 1), strict=True)
        on_all_cores(lambda pair: torch.mm(weights, pair[0], out=pair[1]), stretches)
        return [{"model": self.packing.unpack(row)} for row in rows]

    def pulls(self, uploads: Sequence[Upload]) -> Tensors:
        """Return θ_j · Δ_i for each trainable tensor, as a matrix of uploads × clients.

        Δ_i is what client i's training added to the model that it was sent.
        """
        pairs = [(upload.returned["model"], upload.sent["model"]) for upload in uploads]
        held = self.packing.split(self.models)

        def pull(name: str) -> Tensor:
            changes = torch.empty(len(pairs), held[name].shape[1])
            for change, (returned, sent) in zip(changes, pairs, strict=True):
                torch.sub(returned[name].flatten(), sent[name].flatten(), out=change)
            return inner_products(changes, held[name])

        names = [name for name in self.layout.parameters if name in held]
        return dict(zip(names, on_all_cores(pull, names), strict=True))

    def store(self, uploads: Sequence[Upload]) -> None:
        for upload in uploads:
            self.packing.pack(upload.returned["model"], out=self.models[upload.client])
