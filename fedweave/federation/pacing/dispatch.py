"""Sends some clients a round's model, and keeps their changes apart for a later sum."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy

import torch
from flwr.app import Message

from fedweave.core.tensors import Bundle, Parts
from fedweave.federation import protocol
from fedweave.federation.exchanges.training import Training
from fedweave.federation.pacing.in_flight import InFlight, Update
from fedweave.federation.state import Cohort, RunState
from fedweave.federation.summation import Contribution


class Dispatch(Training):
    def __init__(
        self,
        run: RunState,
        cohort: Cohort,
        attempt: int,
        in_flight: InFlight,
        to_change: Callable[[Bundle, Parts], Bundle],
    ) -> None:
        super().__init__(run, cohort)
        self.attempt, self._in_flight, self._to_change = attempt, in_flight, to_change

    def update_of(self, client: int) -> Update:
        """Say what came of a client whose reply has been taken, or will never be."""
        if receipt := self._accepted.get(client):
            told = receipt.examples, self._losses[client], receipt.kept_state
            return Update(client, self.server_round, None, *told, figures=receipt.figures)
        absence = protocol.OFFLINE if client in self._registry.offline else protocol.TOO_LATE
        self._registry.on_failure(client, reason := self._refused.get(client, absence))
        if self._run.downlink:
            self._run.downlink.note_failure(client, reason, is_training=True)
        return Update(client, self.server_round, self._registry.explain(client, reason))

    def settle(self, busy: Collection[int] = ()) -> tuple[int, int]:
        """Return the bytes that went up and down since the last call, at the end of a round.

        `busy` clients have been sent a later model, of which it is not known that they hold it.
        """
        self.note_trained(client for client in sorted(self._accepted) if client not in busy)
        counts, self._bytes_up, self._bytes_down = (self._bytes_up, self._bytes_down), 0, 0
        return counts

    def _requests(self) -> Iterator[Message]:
        yield from super()._requests()
        # A strategy may change its state in place before a stale reply is read.
        self._sent = dict.fromkeys(self._sent, deepcopy(self.sent_to_all()))

    def _add(self, client: int, contribution: Contribution) -> None:
        next(self.quantizer().words(contribution))  # which refuses what no sum has room for
        upload = {
            part: {name: torch.asarray(values, copy=True) for name, values in tensors.items()}
            for part, tensors in contribution.tensors.items()
        }
        change = self._to_change(upload, self.base_of(client))
        self._in_flight.keep(client, self.server_round, change)
        self._losses[client] = contribution.loss
