"""Keeps a simulation's time, which only training takes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fedweave.core.seeding import random_stream
from fedweave.federation.clock.profile import Profile
from fedweave.training.work import Flops, Work

ROUND_TRIP_SECONDS = 0.1
PAUSE_SECONDS = 60  # after which an absent client has its chance of being there again


class Clock:
    def __init__(
        self, fleet: Sequence[Profile], flops: Sequence[Flops], seed: int, deadline: float | None
    ) -> None:
        self.now = 0.0
        self.deadline = deadline  # for a request, in simulated seconds
        self._fleet, self._flops, self._seed = fleet, flops, seed
        self._availability = np.array([each.availability for each in fleet])
        self._ready = [0.0] * len(fleet)
        self._begun = 0  # the latest round that has waited for its clients
        self._late: set[int] = set()  # in that round
        self._durations: dict[int, float] | None = None  # while it is stopped

    def set_up(self, client: int, down: int, extracted: int) -> None:
        """Busy a client from time 0 with a download, and with the features of some examples."""
        flops = extracted * self._flops[client].body
        self._ready[client] = self._fleet[client].seconds(down=down, flops=flops)

    def ready_at(self, client: int) -> float:
        return self._ready[client]

    def duration(self, client: int, down: int, work: Work, up: int) -> float:
        """Return the seconds from a request's start until its reply is in."""
        profile, network = self._fleet[client], self._flops[client]
        flops = work.body * network.body + work.head * network.head
        return ROUND_TRIP_SECONDS + profile.seconds(down=down, steps=work.steps, flops=flops, up=up)

    def present(self, server_round: int, clients: Sequence[int], least: int = 1) -> list[int]:
        """List those that are there for a round. If too few are, add the first to return."""
        away = self._seconds_away(server_round)
        returns = sorted(away[client] for client in clients if away[client] < math.inf)
        patience = max(returns[:least], default=0)
        return [client for client in clients if away[client] <= patience]

    def wait(self, server_round: int, clients: Sequence[int]) -> float:
        """Return the seconds until all these clients, which are `present`, are there."""
        away = self._seconds_away(server_round)
        return max((away[client] for client in clients if away[client] < math.inf), default=0.0)

    @contextmanager
    def stopped(self) -> Iterator[dict[int, float]]:
        """Let trips take no time and meet no deadline, and yield each client's duration in them."""
        self._durations = {}
        try:
            yield self._durations
        finally:
            self._durations = None

    def is_in_time(self, client: int, duration: float) -> bool:
        """Tell whether the reply to a request that starts now meets the deadline."""
        if self._durations is not None:
            self._durations[client] = duration
            return True
        if self.from_now(client, duration) > (self.deadline or math.inf):
            self._late.add(client)
            return False
        return True

    def late(self, server_round: int) -> set[int]:
        """Return the clients that have missed the deadline in this round."""
        return self._late if server_round == self._begun else set()

    def begin_trip(self, server_round: int, clients: Sequence[int]) -> None:
        """Wait for any absent clients that the round could not do without."""
        if self._durations is None and server_round != self._begun:
            self._begun, self._late = server_round, set()
            self.now += self.wait(server_round, clients)

    def end_trip(self, durations: dict[int, float]) -> None:
        """Move on to the last reply, or to the deadline."""
        if self._durations is None:
            slowest = max((self.from_now(*each) for each in durations.items()), default=0.0)
            self.now += min(slowest, self.deadline or math.inf)

    def from_now(self, client: int, duration: float) -> float:
        """Add to a request's duration what is left of the client's set-up."""
        return max(0.0, self._ready[client] - self.now) + duration

    def _seconds_away(self, server_round: int) -> list[float]:
        """Draw how long each client stays away. Every strategy meets the same absences."""
        is_ever_there = self._availability > 0
        stream = random_stream(self._seed, "absences", server_round)
        tries = stream.geometric(np.where(is_ever_there, self._availability, 1))
        return list(np.where(is_ever_there, (tries - 1.0) * PAUSE_SECONDS, math.inf).tolist())
