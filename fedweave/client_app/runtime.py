"""Answers a run's requests, for simulated clients and for a device alike."""

from collections.abc import Callable

import torch
from flwr.app import Message

from fedweave.client_app.state import StateStore, storing
from fedweave.datasets.examples import ClientData
from fedweave.federation import protocol
from fedweave.federation.protocol import read_setting
from fedweave.kernels.swap import speed_up
from fedweave.models.architectures import ARCHITECTURES
from fedweave.models.copying import copy_of
from fedweave.models.model import Model
from fedweave.run_folder import RunFolder
from fedweave.settings.run import OWN_HALVES, Recipe
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.replies import prepare, respond, to_host
from fedweave.training.direct import SmallCnn
from fedweave.training.graphs import Graphs
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor
from fedweave.training.streams import stream_number


class ClientRuntime:
    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        half: ClientHalf,
        device: torch.device,
        data_of: Callable[[int], ClientData],
        folder: RunFolder,
        *,
        durable: bool,
        graphs: Callable[[], Graphs | None] = lambda: None,
    ) -> None:
        self.half, self.data_of = half, data_of
        self._model, self._folder, self._durable, self._graphs = model, folder, durable, graphs
        self._first = make_learner(model, recipe, half, device, graphs())
        self._learners = {stream_number(): self._first}

    def answer(self, request: Message, client: int, half: ClientHalf) -> Message:
        kind, learner, data = request.metadata.message_type, self.learner(), self.data_of(client)
        if kind == protocol.HANDSHAKE:
            return respond(request, half, learner, data, client, {})[0]
        store, server_round = self.store(client), read_setting(request, protocol.ROUND)
        start = read_setting(request, protocol.STATE_VERSION)
        needed = {start, read_setting(request, protocol.COMMITTED_VERSION)}
        state = store.load(start)
        if kind == protocol.SAVE_MODEL:
            received, own = prepare(request, learner, data, client, state)
            self._save(half.build_predictor(learner, received, own), client, server_round)
            store.prune(server_round, needed)
            return protocol.reply_to(request, {}, {})
        reply, state = respond(request, half, learner, data, client, state)
        if kind == protocol.TRAIN and state:
            store.prune(server_round, needed)
            store.save(to_host(state), server_round)
        return reply

    def store(self, client: int) -> StateStore:
        return StateStore(self._folder.client_state(client), self._durable)

    def learner(self) -> Learner:
        """Clients that train at the same time each need a network."""
        if (number := stream_number()) not in self._learners:
            first = self._first
            self._learners[number] = Learner(
                copy_of(first.network), first.recipe, first.initial, graphs=self._graphs()
            )
        return self._learners[number]

    def _save(self, predictor: Predictor, client: int, server_round: int) -> None:
        weights = to_host({"model": predictor.weights})["model"]
        file = self._folder.client_model(client)
        with storing():
            self._model.save(weights, file, server_round, predictor.rule)


def make_learner(
    model: Model,
    recipe: Recipe,
    half: ClientHalf,
    device: torch.device,
    graphs: Graphs | None = None,
) -> Learner:
    if model.settings.name in ARCHITECTURES:
        speed_up(model.network, recipe.native, recipe.winograd)
    network, small_cnn = model.network.to(device), None
    if device.type == "cpu" and recipe.precision != "bf16" and not recipe.compile:
        small_cnn = SmallCnn.of(network, *model.image_shape[:2])  # compiles before any deadline
    if not type(half).__module__.startswith(OWN_HALVES):
        small_cnn = None  # a user's own half may hook into the layers, or freeze some
    return Learner(network, recipe, model.initial, graphs=graphs, small_cnn=small_cnn)
