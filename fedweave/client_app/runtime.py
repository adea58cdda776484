"""Answers a run's requests, for simulated clients and for a device alike."""

from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import Message

from fedweave.client_app.features.finder import FeatureFinder
from fedweave.client_app.state import StateError, StateStore, storing
from fedweave.core.settings.run import OWN_HALVES, Recipe
from fedweave.core.tensors import Bundle
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.errors import RunError
from fedweave.federation.codecs.folder_shelf import FolderShelf
from fedweave.federation.codecs.grids import Rounded
from fedweave.federation.replies import Reply, Saved, Trained
from fedweave.federation.requests import ClientRequest, Evaluate, RoundRequest, SaveModel, Train
from fedweave.federation.scored import Scored
from fedweave.models.architectures import ARCHITECTURES
from fedweave.models.class_change import ClassChange
from fedweave.models.copying import copy_of
from fedweave.models.earlier_run import own_start
from fedweave.models.kernels.swap import runs_natively, speed_up
from fedweave.models.model import Model
from fedweave.store.best_models import ModelHistory, Write
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.replies import Responder, to_host
from fedweave.training.graphs import Graphs
from fedweave.training.learner import SCORING_BATCH, Learner
from fedweave.training.predictors import Predictor
from fedweave.training.streams import stream_number
from fedweave.training.tasks import task_of

RESIZED_SCORING_BATCH = 32  # a backbone's maps of 256 large images take gigabytes


class LostDeviceError(RunError):
    """This process computes on another kind of device than the client named in its handshake."""


class ClientRuntime:
    """Holds what a process sets up once for a run: its model, learners, data and folders."""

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
        data_digest: str,
        feature_cache: Path,
        earlier: RunFolder | None,  # the folder of the run that this one starts from
        graphs: Callable[[], Graphs | None] = lambda: None,
    ) -> None:
        self.model, self.half, self.data_of = model, half, data_of
        self.folder, self.durable, self.earlier = folder, durable, earlier
        self._recipe, self._graphs, self._data_digest = recipe, graphs, data_digest
        self.shelf = FolderShelf(folder)  # in a simulation, the server fills it
        self._features = FeatureFinder(model, feature_cache)
        self._first = make_learner(model, recipe, half, device, graphs())
        self._learners, self.initial = {stream_number(): self._first}, self._first.initial

    def learner(self) -> Learner:
        """Return this stream's learner. Clients that train at the same time each need one."""
        if (number := stream_number()) not in self._learners:
            self._learners[number] = Learner(
                copy_of(self._first.network),
                self._recipe,
                self.initial,
                task=self._first.task,
                graphs=self._graphs(),
                scoring_batch=_scoring_batch(self.model),
            )
        return self._learners[number]

    def inputs_of(self, client: int, learner: Learner) -> ClientData:
        """Return the client's data, with a frozen body's features if it trains on those."""
        data = self.data_of(client)
        if not trains_on_features(self.model, self.half):
            return data
        file = self.folder.client_features(client)
        return self._features.with_kept_features(data, learner, file, self._data_digest)


class StoredClient(Responder):
    """Answers one request for a client that keeps its state and its models in a run folder."""

    def __init__(self, runtime: ClientRuntime, client: int) -> None:
        super().__init__(runtime.half, runtime.learner(), runtime.data_of(client), client, {})
        self.runtime, self.shelf = runtime, runtime.shelf
        self.store = StateStore(runtime.folder.client_state(client), runtime.durable)

    def answer(self, request: ClientRequest, message: Message) -> Reply:
        runtime, learner = self.runtime, self.learner
        if request.run.frozen != runtime.model.frozen:
            raise StateError("its frozen weights are not those that the server has")
        learner.initial = runtime.initial
        if request.run.own_start and (file := self.own_start_file(request)):
            with storing():
                learner.initial = learner.to_device(own_start(runtime.model, file))
        if self.is_device and isinstance(request, RoundRequest):
            with storing():
                self.shelf.keep_only(request.held)
        return super().answer(request, message)

    def keep_model(self, model: Rounded) -> None:
        if self.is_device:
            with storing():
                self.shelf.add(model)

    def train(self, request: Train, received: Bundle) -> Trained:
        self._restore(request)
        trained = super().train(request, received)
        if self.state:
            self._prune_states(request)
            self.store.save(to_host(self.state), request.server_round)
        return trained

    def evaluate(self, request: Evaluate, received: Bundle) -> Scored:
        self._restore(request)
        return super().evaluate(request, received)

    def keep_candidate(self, request: Evaluate, predictor: Predictor) -> None:
        if best_rounds := request.best_rounds:
            write, durable = self._writer(predictor), self.runtime.durable
            with storing():
                self._history().candidates.add(request.server_round, best_rounds, write, durable)

    def save_model(self, request: SaveModel, received: Bundle) -> Saved:
        self._restore(request)
        # On an evaluation's random streams, the model that is saved is the one that was scored.
        received, own = self.begin(request, received, "evaluate")
        write = self._writer(self.build_predictor(request, received, own))
        with storing():
            has_best = self._history().finish(request.server_round, request.best_rounds, write)
        self._prune_states(request)
        return Saved(has_best)

    def own_start_file(self, request: ClientRequest) -> Path | None:
        """Find this client's model of the run that `init` names."""
        earlier = self.runtime.earlier
        if not earlier:
            return None
        file = served_round(earlier, request.run.init_round).client_model(self.client)
        return file if file.exists() else None

    def load_state(self, current: int, inherited: int) -> Bundle:
        earlier = self.runtime.earlier
        if current or not earlier:
            return self.store.load(current)
        return StateStore(earlier.client_state(self.client), durable=False).load(inherited)

    def load_inputs(self) -> ClientData:
        return self.runtime.inputs_of(self.client, self.learner)

    def _restore(self, request: RoundRequest) -> None:
        """Load the state that the request names, and the data to work on."""
        # With device=auto, a new process that cannot open the GPU would go on without it.
        if request.device not in (None, device := self.learner.device.type):
            raise LostDeviceError(
                f"it joined on {request.device}, and its new process computes on {device}"
            )
        self.state = self.load_state(request.state.current, request.state.inherited)
        if request.run.init_classes and not request.state.current:
            # Without a state, a client starts from its own model, which can always be grown.
            change = ClassChange.between(request.run.init_classes, self.runtime.model.classes)
            self.state = (change and change.grow_state(self.state)) or {}
        self.data = self.load_inputs()

    def _prune_states(self, request: RoundRequest) -> None:
        state = request.state
        self.store.prune(request.server_round, {state.current, state.committed, *state.best})

    def _history(self) -> ModelHistory:
        folder = self.runtime.folder
        return ModelHistory(folder, folder.client_model(self.client))

    def _writer(self, predictor: Predictor) -> Write:
        learner, model = self.learner, self.runtime.model
        own = {} if learner.initial is self.runtime.initial else learner.initial
        weights = to_host({"model": own | predictor.weights})["model"]
        server_round, rule = learner.server_round, predictor.rule
        return lambda file, durable: model.save(weights, file, server_round, rule, durable)


def make_learner(
    model: Model,
    recipe: Recipe,
    half: ClientHalf,
    device: torch.device,
    graphs: Graphs | None = None,
) -> Learner:
    settings = model.settings
    if settings.name in ARCHITECTURES and settings.tune == "all":
        in_bf16 = recipe.precision == "bf16" and device.type == "cpu" and not recipe.compile
        speed_up(model.network, recipe.native and device.type == "cpu", recipe.winograd, in_bf16)
        if in_bf16 and runs_natively(model.network):  # which rounds where it pays, without autocast
            recipe = recipe.model_copy(update={"precision": "float32"})
    network, batch = model.network.to(device), _scoring_batch(model)
    task = task_of(model.data)
    learner = Learner(network, recipe, model.initial, task=task, graphs=graphs, scoring_batch=batch)
    noise = torch.from_numpy(model.inputs.noise(1))
    examples = Examples.of(noise, task.some_targets(1), model.mean, model.std)
    learner.stepper.compile_kernels(learner.usual_loss(), recipe, learner.scoring_batches(examples))
    return learner


def trains_on_features(model: Model, half: ClientHalf) -> bool:
    """Tell whether stored features can stand in for the images. A user's half may need those."""
    return model.settings.tune == "head" and model.inputs.kind == "image" and _is_ours(half)


def _scoring_batch(model: Model) -> int:
    return RESIZED_SCORING_BATCH if model.settings.size else SCORING_BATCH


def _is_ours(half: ClientHalf) -> bool:
    return type(half).__module__.startswith(OWN_HALVES)
