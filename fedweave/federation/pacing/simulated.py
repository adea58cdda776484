"""Lets simulated clients arrive by the clock.

How long a client takes is known only once it has trained. So it trains as soon as it is drawn,
and its update then waits on disk until the clock reaches it.
"""

from collections.abc import Collection
from dataclasses import replace

from fedweave.core.seeding import derive_seed
from fedweave.federation import protocol
from fedweave.federation.pacing.dispatch import Dispatch
from fedweave.federation.pacing.in_flight import InFlight, Update
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Transport


class SimulatedTrainers:
    def __init__(self, transport: Transport, run: RunState, in_flight: InFlight) -> None:
        assert run.clock
        self._transport, self._run, self._clock = transport, run, run.clock
        self._in_flight = in_flight
        self._training = {update.client: update for update in in_flight.updates}
        self._lots = {update.client: self._lot(update) for update in in_flight.updates}
        self._prepared: dict[int, tuple[Update, float]] = {}  # each with its duration
        self._dispatches: list[Dispatch] = []  # of this round
        self._returned: set[int] = set()  # absent in this round, until they were waited for

    @property
    def training(self) -> Collection[int]:
        return self._training.keys()

    def idle(self, server_round: int) -> list[int]:
        free = [client for client in self._run.candidates() if client not in self._training]
        present = self._clock.present(server_round, free, least=0)
        return sorted({*present, *self._returned.intersection(free)})

    def prepare(self, dispatch: Dispatch) -> None:
        with self._clock.stopped() as durations:
            for reply in self._transport.submit(dispatch):
                dispatch.take(reply)
        for client in dispatch.cohort.clients:
            self._prepared[client] = dispatch.update_of(client), durations.get(client, 0.0)
        self._dispatches.append(dispatch)

    def start(self, client: int) -> None:
        clock, (update, duration) = self._clock, self._prepared.pop(client)
        arrival = max(clock.now, clock.ready_at(client)) + duration
        if clock.deadline and arrival - clock.now > clock.deadline:
            self._in_flight.discard(update)
            update = Update(client, update.started, protocol.TOO_LATE)
            arrival = clock.now + clock.deadline
        self._training[client] = replace(update, arrival=arrival)
        self._lots[client] = self._lot(update)

    def next_update(self) -> Update:
        update = min(self._training.values(), key=self._order)
        self._clock.now = update.arrival
        return self._training.pop(update.client)

    def wait_for_any(self, server_round: int, clients: list[int]) -> bool:
        if not self._returned.isdisjoint(clients):
            return True
        soonest = self._clock.present(server_round, clients, least=1)
        self._clock.now += self._clock.wait(server_round, soonest)
        self._returned.update(soonest)
        return bool(soonest)

    def abandon(self) -> None:
        while self._training:
            self._in_flight.discard(self._training.popitem()[1])

    def end_round(self) -> tuple[int, int]:
        self._in_flight.note(sorted(self._training.values(), key=self._order))
        counts = [dispatch.settle() for dispatch in self._dispatches]
        self._dispatches, self._returned = [], set()
        return sum(up for up, _ in counts), sum(down for _, down in counts)

    def _order(self, update: Update) -> tuple[float, int, int]:
        return update.arrival, update.started, self._lots[update.client]

    def _lot(self, update: Update) -> int:
        """Draw an update's place among those that arrive with it. A resume draws the same."""
        return derive_seed(self._run.strategy.seed, "ties", update.started, update.client)
