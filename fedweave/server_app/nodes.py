"""The clients as the round loop reaches them."""

import json
from collections.abc import Iterable
from typing import Any

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.server_app.courier import deliver
from fedweave.server_app.plan import Plan
from fedweave.strategies.base.exchange import Exchange


class SimulatedNodes:
    """They are all there from the start, and find their data through the run's settings."""

    def __init__(self, grid: Grid, plan: Plan) -> None:
        self._grid, self._plan = grid, plan
        self.config = ConfigRecord({protocol.SETTINGS: json.dumps(plan.settings.as_dict())})

    def open(self) -> None:
        self._plan.strategy.open(self._grid, self._plan.model.initial, self.config)

    def deliver(self, exchange: Exchange[Any]) -> Iterable[Message]:
        for reply in deliver(self._grid, exchange.requests(), self._plan.settings.deadline):
            # To go on without its client would be another experiment.
            if failure := protocol.worker_failure(reply):
                raise RunError(
                    f"Round {exchange.server_round} stopped, and `fedweave resume` plays it again. "
                    f"A worker failed: {failure}"
                )
            yield reply

    def look_around(self) -> None:
        """None comes or goes."""

    def wait_for(self, clients: Iterable[int]) -> None:
        """None is ever offline."""

    def note_failures(self, failures: dict[int, str]) -> None:
        """None changes by failing."""
