"""Scores a round on the devices that keep pace, between their turns at training.

The model stays as it is until the next round has its updates. Each device that is free at some
time before then is asked, unless it is known to be slow.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flwr.app import Message, MetricRecord

from fedweave.federation.exchanges.base import ShortfallError
from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.pacing.devices import DeviceTrainers
from fedweave.federation.requests import BestRounds
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Posting

# A device keeps pace if it takes at most this many times as long as those that end a round.
SLOW_FACTOR, LEAST_PATIENCE_SECONDS = 3, 1.0
NOT_AWAITED = "the run did not wait for it"


class PiecemealEvaluation(Evaluation):
    """Asks its clients a few at a time, and does not count the others as failures."""

    def __init__(self, run: RunState, server_round: int, best_rounds: BestRounds | None) -> None:
        super().__init__(run, server_round, best_rounds)
        self.unasked, self._asking = set(self._clients), list[int]()

    def request_for(self, client: int) -> Message:
        self.unasked.remove(client)
        self._asking = [client]
        return next(self._requests())

    @property
    def has_scores(self) -> bool:
        return bool(self._accepted)

    def close(self) -> MetricRecord:
        heard = self._accepted.keys() | self._refused.keys() | self._registry.offline
        others = {client: NOT_AWAITED for client in self._clients if client not in heard}
        self._clients = [client for client in self._clients if client in heard]
        metrics = None
        with suppress(ShortfallError):
            metrics = self.collect(())
        self.failures = dict(sorted((self.failures | others).items()))
        return self._outcome({}, None) if metrics is None else metrics

    def _largest_first(self) -> list[int]:
        return self._asking


class DeviceScoring:
    def __init__(
        self,
        transport: Posting,
        trainers: DeviceTrainers,
        run: RunState,
        exchange: PiecemealEvaluation,
        updates: int,  # that end a round
        gather: Callable[[], None],  # waits for the next round's updates
    ) -> None:
        self.exchange, self._transport, self._trainers = exchange, transport, trainers
        self._registry, self._updates, self._gather = run.registry, updates, gather
        self._asked_at: dict[int, float] = {}  # of the requests without a reply
        self._quickest: float | None = None  # the seconds that the first reply took
        self._is_closed = False
        self._ask_the_free()

    def result(self) -> MetricRecord:
        self._trainers.on_poll = self._ask_the_free
        self._gather()
        self._trainers.on_poll = lambda: None
        self._transport.wait(self._has_waited_enough)
        self._is_closed = True
        return self.exchange.close()

    def _patience(self) -> float:
        seconds = sorted(self._trainers.seconds.values())[: self._updates]
        return max(LEAST_PATIENCE_SECONDS, SLOW_FACTOR * max([*seconds, self._quickest or 0]))

    def _ask_the_free(self) -> None:
        trainers, patience = self._trainers, self._patience()
        for client in sorted(self.exchange.unasked - trainers.busy.keys() - self._registry.offline):
            if trainers.seconds.get(client, 0) <= patience:
                self._asked_at[client] = time.monotonic()
                self._transport.post(partial(self._take, client), self.exchange.request_for(client))

    def _has_waited_enough(self) -> bool:
        if not self._asked_at:
            return True
        waited = time.monotonic() - max(self._asked_at.values())
        if not (self.exchange.has_scores and waited > self._patience()):
            return False
        for client, since in self._asked_at.items():  # so that it is not waited for again
            self._trainers.seconds[client] = time.monotonic() - since
        return True

    def _take(self, client: int, reply: Message) -> None:
        seconds = time.monotonic() - self._asked_at.pop(client)
        if self._is_closed:
            self._trainers.seconds[client] = seconds
        elif self.exchange.take(reply) and self._quickest is None:
            self._quickest = seconds
