"""Sets up a simulation's clients once in a process, and then answers for any of them."""

import json
from dataclasses import replace
from functools import lru_cache

import torch
from flwr.app import Message

from fedweave.attacks.loading import build_attack
from fedweave.attacks.poisoning import of_attacker, of_honest
from fedweave.client_app import faults
from fedweave.client_app.masking import Masker
from fedweave.client_app.newcomer import AsNewcomer
from fedweave.client_app.runtime import ClientRuntime, StoredClient
from fedweave.core.files import cache_root
from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import Settings
from fedweave.core.tensors import Bundle
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.datasets.batches.resident import ResidentData
from fedweave.datasets.encoded import encoded
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.datasets.partitions.run_split import load_partitioned
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.absences import corrupt_clients
from fedweave.federation.clock.trips import WithWork
from fedweave.federation.mask_messages import SIMULATED_RUN
from fedweave.federation.masking import FolderVault, simulated_identity
from fedweave.federation.replies import Introduction, Reply, Trained
from fedweave.federation.requests import ClientRequest, Train
from fedweave.models.digests import check_servers_inputs
from fedweave.models.earlier_run import init_folder
from fedweave.models.start import starting_model
from fedweave.store.run_folder import RunFolder
from fedweave.strategies.loading import build_client_half
from fedweave.training.accelerators import prepare_device
from fedweave.training.graphs import Graphs, graphs_of, wants_graphs
from fedweave.training.threads import using_threads


class Simulation:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.corrupt = settings, corrupt_clients(settings)
        self._device = device = prepare_device(settings.device, settings.train)
        folder = RunFolder(settings.out)
        images = encoded(load_partitioned(settings), encoding := read_encoding(folder))
        half = build_client_half(settings.strategy)
        model = starting_model(settings, images.metadata.with_encoding(encoding))
        check_servers_inputs(settings, model, images.metadata.digest)
        partition = Partition(**read_partition_file(folder.partition))
        data = ResidentData(images, partition, settings, (model.mean, model.std), device)
        self._newcomers = newcomers_of(settings)
        self._data, self.attack = data, build_attack(settings, model.data)
        self.members = [each for each in range(settings.clients) if each not in self._newcomers]
        # The server makes a state durable when a checkpoint comes to depend on it.
        self.runtime = ClientRuntime(
            model,
            settings.train,
            half,
            device,
            lru_cache(maxsize=1)(self._data_of),  # a request asks twice
            folder,
            durable=False,
            data_digest=images.digest,
            feature_cache=cache_root() / "features",
            earlier=init_folder(settings) if settings.init else None,
            graphs=self._graphs,
        )
        # Each of `client_models` has a runtime of its own, and this is the first.
        others = [{"model": each, "client_models": None} for each in settings.client_models or ()]
        self._by_network = [self, *(Simulation(settings.model_copy(update=o)) for o in others[1:])]
        if device.type == "cuda":
            torch.cuda.synchronize()  # other streams are to read all this

    def answer(self, request: ClientRequest, message: Message, client: int) -> Reply:
        settings = self.settings
        if client >= settings.clients:  # a spare node
            return Introduction(client)
        if (own := self._by_network[client % len(self._by_network)]) is not self:
            return own.answer(request, message, client)
        masker = Masker(
            lambda _: simulated_identity(client, settings.clients),
            SIMULATED_RUN,
            FolderVault(self.runtime.folder.masks / str(client), durable=False),
            is_simulated=True,
        )
        with using_threads(settings.threads):
            reply = masker.answer(request, message, lambda: self._responder(client))
        return WithWork(reply, self.runtime.learner().work) if isinstance(request, Train) else reply

    def _data_of(self, client: int) -> ClientData:
        data = self._data.of_client(client)
        if client in self._newcomers:
            return data
        if client in self.corrupt:
            random = random_stream(self.settings.seed, "poison", client=client)
            return of_attacker(self.attack, data, random)
        return of_honest(self.attack, data)

    def _responder(self, client: int) -> StoredClient:
        settings, responder = self.settings, SimulatedClient(self, client)
        if client in self._newcomers:
            half = responder.half
            responder.half = AsNewcomer(member=half, recipe=settings.train, seed=settings.seed)
        return responder

    def _graphs(self) -> Graphs | None:
        is_graphed = self._device.type == "cuda" and wants_graphs(self.settings)
        return graphs_of(torch.cuda.current_stream()) if is_graphed else None


class SimulatedClient(StoredClient):
    """Adds the faults that `faults.*` asks for, and the pooled data of a centralized run."""

    def __init__(self, simulation: Simulation, client: int) -> None:
        super().__init__(simulation.runtime, client)
        self._simulation = simulation
        self._pooled: list[int] = []  # the clients whose images are trained on together

    def train(self, request: Train, received: Bundle) -> Trained:
        simulation, settings = self._simulation, self._simulation.settings
        if not self.half.is_federated:
            self._pooled = simulation.members
            return super().train(request, received)
        attack = simulation.attack
        is_altered = attack.defines("corrupt") or settings.faults.scale != 1
        if is_altered and self.client in simulation.corrupt:
            self.half = faults.Corrupting(honest=self.half, attack=attack)
        # It trains first, so that its state moves on as a device's would whose reply is lost.
        trained = super().train(request, received)
        if settings.faults.dropout and faults.drops_out(settings, self.client, request):
            raise RunError(protocol.DROPPED_OUT)
        return trained

    def load_inputs(self) -> ClientData:
        data = super().load_inputs()
        parts = [self.runtime.inputs_of(each, self.learner).train for each in self._pooled]
        return replace(data, pool=Examples.joined(parts)) if parts else data


@lru_cache(maxsize=1)
def open_simulation(settings_json: str, run_id: int) -> Simulation:
    """Set up the simulation, unless this process has. `run_id` tells two runs of it apart."""
    return Simulation(Settings.parse(json.loads(settings_json)))
