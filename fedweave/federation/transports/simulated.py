"""Carries a run's requests to simulated clients, which are all there and share the run folder."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.absences import corrupt_clients, is_absence_asked_for
from fedweave.federation.clock.trips import Trips
from fedweave.federation.exchanges.base import Exchange
from fedweave.federation.exchanges.masked import Leg
from fedweave.federation.exchanges.training import Training
from fedweave.federation.mask_messages import SIMULATED_RUN
from fedweave.federation.masking import Roster, simulated_roster
from fedweave.federation.refusals import storage_failure, worker_failure
from fedweave.federation.state import RunState
from fedweave.federation.transports.polling import poll
from fedweave.models.kernels.compiler import warn_if_unbuildable
from fedweave.models.model import Model
from fedweave.store.run_folder import RunFolder
from fedweave.training.accelerators import resolve_device, warn_of_unused_gpu

POLL_SECONDS = 0.03
# Flower's simulation holds a request, and then its reply, in the server's memory.
MEMORY_SHARE_IN_FLIGHT = 1 / 16


class StreamingGrid(Grid):
    """Marks a grid that need not be polled: its `send_and_receive` works a few at a time."""


class SimulatedTransport:
    rounds_are_cheap = clients_read_folder = True
    trips_are_dear = False
    run_name = SIMULATED_RUN

    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, RunFolder(settings.out)

    def check(self) -> None:
        settings = self._settings
        if ray_cluster(settings):  # its machines are not this one
            return
        # A missing GPU is for the engine to refuse, since a login node plans runs too.
        warn_of_unused_gpu(settings.device)
        may_be_cpu = settings.train.native and settings.device in ("cpu", "auto")
        if may_be_cpu and resolve_device(settings.device).type == "cpu":
            warn_if_unbuildable()

    def discover(self, grid: Grid, is_masked: bool) -> Settings:
        return self._settings

    def connect(self, grid: Grid, run: RunState, model: Model) -> None:
        self._grid, self._registry, clients = grid, run.registry, run.registry.clients
        self.forget_sums()  # so that a resume draws the same faults as an unbroken run
        self._corrupt = corrupt_clients(self._settings)
        if self._corrupt:  # a ruined model is then the result, for as long as it can be scored
            run.largest_loss = math.inf
        self._erring: set[int] = set()  # the nodes whose client raised an error
        simulation = json.dumps(self._settings.as_dict())
        run.options = run.options.model_copy(update={"simulation": simulation})
        run.registry.register_all(grid, run.handshake)
        if len(devices := sorted({info.device for info in clients})) > 1:
            raise RunError(
                f"Some workers compute on {devices[0]} and others on {devices[1]}, so not all "
                "could open the GPU. Free it, or use device=cpu."
            )
        run.registry.on_failure = self._stop_unless_asked_for
        run.newcomers = newcomers_of(self._settings)
        for client in run.newcomers:  # to a strategy, they are clients without training data
            clients[client] = replace(clients[client], train=0)
        self._trips = Trips(run)
        self._trips.set_up(self._settings, model, is_resumed=self._folder.checkpoint.exists())

    def refresh(self, awaited: Iterable[int] = ()) -> None:
        """Do nothing, since no client comes or goes."""

    def submit(self, exchange: Exchange[Any] | Leg) -> Iterator[Message]:
        """Send each exchange by itself, once its replies are awaited. Messages are cheap here."""
        self._exchange = exchange.exchange if isinstance(exchange, Leg) else exchange  # being read
        yield from self._trips.make(self._exchange, exchange.requests(), self._send)

    def _send(self, requests: Iterator[Message]) -> Iterator[Message]:
        grid, exchange, deadline = self._grid, self._exchange, self._settings.real_deadline
        if isinstance(grid, StreamingGrid):
            replies = grid.send_and_receive(requests, timeout=deadline)
        else:
            room = psutil.virtual_memory().total * MEMORY_SHARE_IN_FLIGHT
            replies = poll(grid, requests, deadline, room, POLL_SECONDS)
        for reply in replies:
            # To go on without its client would be another experiment.
            if (failure := worker_failure(reply)) is not None:
                raise _stopped(exchange, f"A worker failed: {failure}")
            if failure := storage_failure(reply):
                raise _stopped(exchange, f"A client's storage failed: {failure}")
            if reply.has_error() and not is_absence_asked_for(
                self._settings, reply.error.reason or ""
            ):
                self._erring.add(reply.metadata.src_node_id)
            yield reply

    def roster(self) -> Roster:
        return simulated_roster(self._settings.clients)

    def recipe(self) -> str:
        return ""  # each request holds all the settings

    def forget_sums(self) -> None:
        shutil.rmtree(self._folder.masks, ignore_errors=True)

    def _stop_unless_asked_for(self, client: int, reason: str) -> None:
        """Stop the run at a client's failure, unless the settings simulate that fault."""
        settings, exchange = self._settings, self._exchange
        if is_absence_asked_for(settings, reason):
            return
        if self._registry.clients[client].node not in self._erring:
            if isinstance(exchange, Training) and client in self._corrupt:
                return  # the server has refused its spoiled update
            if reason.endswith(protocol.DIVERGED):
                diverged = f"The run diverged in round {exchange.server_round}."
                if self._corrupt:
                    finding = reason.removesuffix(protocol.DIVERGED)
                    reason = f"{finding}, under the attack of faults.corrupt."
                raise RunError(f"{diverged} Client {client}: {reason}")
        raise _stopped(exchange, f"Client {client} failed: {reason}")

    def state_files(self, versions: Sequence[int], after: int = 0) -> list[Path]:
        return [
            self._folder.client_state(client) / f"{version}.safetensors"
            for client, version in enumerate(versions)
            if version > after
        ]


def _stopped(exchange: Exchange[Any], cause: str) -> RunError:
    return RunError(
        f"Round {exchange.server_round} stopped, and `fedweave resume` plays it again. {cause}"
    )


def ray_cluster(settings: Settings) -> str | None:
    """Return the address of the cluster that the clients run on, if they do."""
    address = os.environ.get("RAY_ADDRESS", "local")
    return address if settings.engine.name == "flower" and address != "local" else None
