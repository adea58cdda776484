"""One client as a message finds it, whether it is simulated or a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from flwr.app import Message

from fedweave.client_app.state import StateStore
from fedweave.datasets.examples import ClientData
from fedweave.federation import protocol
from fedweave.kernels.swap import speed_up
from fedweave.models.architectures import ARCHITECTURES
from fedweave.models.model import Model
from fedweave.settings.run import OWN_HALVES, Recipe
from fedweave.strategies.base.client import ClientHalf, predicting_weights, respond, to_host
from fedweave.training.direct import SmallCnn
from fedweave.training.graphs import Graphs
from fedweave.training.learner import Learner


@dataclass(frozen=True)
class Seat:
    client: int
    half: ClientHalf
    model: Model
    learner: Learner
    data: ClientData
    store: StateStore
    model_file: Path

    def answer(self, request: Message) -> Message:
        kind = request.metadata.message_type
        turn = self.half, self.learner, self.data, self.client
        if kind == protocol.DESCRIBE:
            return respond(request, *turn, {})[0]
        server_round = read_number(request, protocol.ROUND)
        start = read_number(request, protocol.STATE_VERSION)
        needed = {start, read_number(request, protocol.COMMITTED_VERSION)}
        state = self.store.load(start)
        if kind == protocol.SAVE_MODEL:
            weights = predicting_weights(request, *turn, state)
            self.model.save(to_host({"model": weights})["model"], self.model_file, server_round)
            self.store.prune(server_round, needed)
            return protocol.reply_to(request, {}, {})
        reply, state = respond(request, *turn, state)
        if kind == protocol.TRAIN and state:
            self.store.prune(server_round, needed)
            self.store.save(to_host(state), server_round)
        return reply


def make_learner(
    model: Model,
    recipe: Recipe,
    half: ClientHalf,
    device: torch.device,
    graphs: Graphs | None = None,
) -> Learner:
    if model.settings.name in ARCHITECTURES:
        speed_up(model.network, recipe.native)
    network, small_cnn = model.network.to(device), None
    if device.type == "cpu" and recipe.precision != "bf16" and not recipe.compile:
        small_cnn = SmallCnn.of(network, *model.image_shape[:2])  # compiles before any deadline
    if not type(half).__module__.startswith(OWN_HALVES):
        small_cnn = None  # a user's own half may hook into the layers, or freeze some
    return Learner(network, recipe, model.initial, graphs=graphs, small_cnn=small_cnn)


def read_number(request: Message, key: str) -> int:
    return int(cast(int, request.content["config"][key]))
