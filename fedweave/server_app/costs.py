"""Logs what a run costs in bytes and in simulated time."""

from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from itertools import cycle, islice
from typing import Any

from rich.filesize import decimal

from fedweave.federation.clock.clock import Clock
from fedweave.federation.clock.profile import Profile
from fedweave.federation.state import RunState
from fedweave.federation.traffic import Traffic
from fedweave.server_app.client_models import client_models
from fedweave.server_app.plan import Plan
from fedweave.store.run_folder import RoundRecord
from fedweave.training.flops import count_flops


def make_clock(plan: Plan) -> Clock | None:
    """Start a simulation's clock. Without a fleet, the deadline is in real time."""
    if not plan.transport.clients_read_folder:
        return None
    settings = plan.settings
    networks = map(count_flops, client_models(settings, plan.model))
    flops = list(islice(cycle(networks), settings.clients))
    if settings.fleet and plan.strategy.is_federated:
        return Clock(plan.fleet, flops, settings.seed, settings.deadline)
    return Clock([Profile()] * settings.clients, flops, settings.seed, deadline=None)


class Costs:
    """Gives each round's record its costs. It is built with the records of the rounds so far."""

    def __init__(self, run: RunState, records: Iterable[RoundRecord]) -> None:
        self._run, self._clock = run, run.clock
        for last in deque(records, maxlen=1):
            if last["simulated_seconds"] is None:  # its earlier rounds were not timed
                self._clock = None
            elif self._clock:
                self._clock.now = last["simulated_seconds"]

    def of_round(self, server_round: int) -> RoundRecord:
        """Return the bytes since the last call, and the time so far."""
        costs: RoundRecord = {"simulated_seconds": self._clock.now if self._clock else None}
        if absent := self._run.absent(server_round):
            costs["absent"] = len(absent)
        return self._run.traffic.take(server_round) | costs


def total_costs(records: Iterable[RoundRecord], traffic: Traffic) -> dict[str, Any]:
    """Add up the rounds and the bytes since. A total is None unless every round has its part."""
    totals: dict[str, Any] = traffic.untaken()
    seconds = None
    for record in records:
        seconds = record["simulated_seconds"]
        for key, total in totals.items():
            totals[key] = None if None in (total, record[key]) else total + record[key]
    return totals | {"simulated_seconds": seconds}


def describe_time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def describe_costs(summary: dict[str, Any], has_fleet: bool) -> list[str]:
    """Word a finished run's totals. Its time says little unless the user has chosen the fleet."""
    if summary["wire_up"] is None:
        return []
    up, down = decimal(summary["wire_up"]), decimal(summary["wire_down"])
    line = f"The clients sent {up} and received {down}."
    if has_fleet:
        line += f" Training took {describe_time(summary['simulated_seconds'])} of simulated time."
    return [line]
