"""What a simulated client works with. A process builds it once and reuses it for every client."""

import copy
import json
from functools import lru_cache

import torch

from fedweave.client_app.faults import corrupt_clients
from fedweave.client_app.runtime import Seat, make_learner
from fedweave.client_app.state import StateStore
from fedweave.datasets.partition import Partition
from fedweave.datasets.partition_file import read_partition_file
from fedweave.datasets.resident import ResidentData
from fedweave.datasets.sources import load_dataset
from fedweave.models.model import build_model
from fedweave.run_folder import RunFolder
from fedweave.settings.run import Settings
from fedweave.strategies.base.loading import build_client_half
from fedweave.training.accelerators import prepare_device
from fedweave.training.graphs import Graphs, graphs_of, wants_graphs
from fedweave.training.learner import Learner
from fedweave.training.streams import stream_number


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._folder = settings, RunFolder(settings.out)
        self.corrupt = corrupt_clients(settings)
        self._device = device = prepare_device(settings.device, settings.train)
        data = load_dataset(settings.dataset)
        self._half = build_client_half(settings.strategy)
        self._model = model = build_model(settings.model, data.shape, data.classes, settings.seed)
        self._first = make_learner(model, settings.train, self._half, device, self._graphs())
        self._learners = {stream_number(): self._first}
        partition = Partition(**read_partition_file(self._folder.partition))
        self._data = ResidentData(data, partition, settings, (model.mean, model.std), device)
        if device.type == "cuda":
            torch.cuda.synchronize()  # other streams are to read all this

    def seat(self, client: int) -> Seat:
        return Seat(
            client=client,
            half=self._half,
            model=self._model,
            learner=self._learner(),
            data=self._data.of_client(client),
            # The server makes a state durable when a checkpoint comes to depend on it.
            store=StateStore(self._folder.client_state(client), durable=False),
            model_file=self._folder.client_model(client),
        )

    def _learner(self) -> Learner:
        """Clients that train at the same time each need a network."""
        if (number := stream_number()) not in self._learners:
            network, initial = copy.deepcopy(self._first.network), self._first.initial
            self._learners[number] = Learner(
                network, self.settings.train, initial, graphs=self._graphs()
            )
        return self._learners[number]

    def _graphs(self) -> Graphs | None:
        is_graphed = self._device.type == "cuda" and wants_graphs(self.settings)
        return graphs_of(torch.cuda.current_stream()) if is_graphed else None


@lru_cache(maxsize=1)
def open_workspace(settings_json: str, run_id: int) -> Workspace:
    """`run_id` keeps a long-lived process from mistaking a new run for one that it has seen."""
    return Workspace(Settings.parse(json.loads(settings_json)))
