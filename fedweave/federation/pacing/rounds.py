"""Plays one round: starts clients as others finish, and sums the first updates to arrive."""

import logging
import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol, cast

from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import PacingSettings
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.exchanges.base import ShortfallError
from fedweave.federation.figures import mean_figures
from fedweave.federation.pacing.dispatch import Dispatch
from fedweave.federation.pacing.in_flight import InFlight, Update
from fedweave.federation.pacing.quota import Quota
from fedweave.federation.pacing.staleness import Staleness, stale_rules
from fedweave.federation.registry import needed_for
from fedweave.federation.state import RunState, cohort_size
from fedweave.federation.strategy import SummingStrategy
from fedweave.federation.summation import (
    Contribution,
    OutOfRangeError,
    Summation,
    Total,
    quantizer_for,
)
from fedweave.federation.transports.base import ATTEMPTS

log = logging.getLogger(__name__)


class Trainers(Protocol):
    """Has clients train at their own speed, by a simulated clock or on real devices."""

    @property
    def training(self) -> Collection[int]:
        """The clients whose updates are awaited."""

    def idle(self, server_round: int) -> list[int]:
        """List the clients that could start now."""

    def prepare(self, dispatch: Dispatch) -> None:
        """Take the requests of clients that will all start before the model changes."""

    def start(self, client: int) -> None: ...

    def next_update(self) -> Update | None:
        """Wait for the next to arrive. None says that another client has become idle."""

    def wait_for_any(self, server_round: int, clients: list[int]) -> bool:
        """Wait until one of these clients is idle, and tell whether one is."""

    def abandon(self) -> None:
        """Give up on all updates that are awaited."""

    def end_round(self) -> tuple[int, int]:
        """Note what a resume goes on with, and return the round's bytes up and down."""


class PacedRound:
    def __init__(
        self,
        run: RunState,
        pacing: PacingSettings,
        trainers: Trainers,
        in_flight: InFlight,
        server_round: int,
    ) -> None:
        self._run, self._trainers, self._in_flight = run, trainers, in_flight
        self._strategy = strategy = cast(SummingStrategy, run.strategy)
        self._round, self._cohort = server_round, run.draw(server_round)
        online = [each for each in run.candidates() if each not in run.registry.offline]
        cohort = cohort_size(self._cohort.rate, len(run.candidates()), 1)
        self.quota = Quota.of(pacing, max(1, min(cohort, len(online))))
        updates = self.quota.updates
        self._needed = max(needed_for(strategy.quorum, updates), strategy.least_survivors(updates))
        self._staleness = Staleness(stale_rules(strategy), strategy)
        self._arrived: dict[int, Update] = {}
        self._failures: dict[int, str] = {}
        self._failed = 0  # since the round last had to ask again
        self._tries: Counter[int] = Counter()
        self._next: deque[int] = deque()  # drawn, and waiting for room
        self._draws = self._started = 0

    def gather(self) -> None:
        """Wait until the round has its updates. The strategy's state stays as it is."""
        while len(self._arrived) < self.quota.updates:
            self._start_more()
            if self._trainers.training:
                if update := self._trainers.next_update():
                    self._take(update)
            elif len(self._arrived) >= self._needed:
                return
            elif self._trainers.wait_for_any(self._round, self._may_try(self._run.candidates())):
                self._failed = 0
            else:
                raise self._shortfall()

    def aggregate(self) -> dict[str, Any]:
        """Update the strategy, move the clients on to their new states, and return the metrics."""
        strategy, updates = self._strategy, [self._arrived[c] for c in sorted(self._arrived)]
        strategy.server_round, strategy.overlap = self._round, self.quota.overlap
        strategy.apply(total := self._sum(updates))
        for update in updates:
            self._run.versions[update.client] = update.started if update.kept_state else 0
            self._in_flight.discard(update)
        who: dict[str, Any] = {"arrived": [update.client for update in updates]}
        if self.quota.is_buffered:
            who["staleness"] = [self._round - update.started for update in updates]
        else:
            who["left_out"] = sorted(self._trainers.training)
            self._trainers.abandon()
        bytes_up, bytes_down = self._trainers.end_round()
        return {
            "train_loss": total.loss if math.isfinite(total.loss) else None,
            **mean_figures((update.examples, update.figures) for update in updates),
            "bytes_up": bytes_up,
            "bytes_down": bytes_down,
            "sampled": self._started,
            "failed": len(self._failures),
            **who,
            **({"failures": dict(sorted(self._failures.items()))} if self._failures else {}),
        }

    def _start_more(self) -> None:
        trainers = self._trainers
        if not self._next:
            self._draw()
        while self._next and len(trainers.training) < self.quota.at_a_time:
            trainers.start(self._next.popleft())
            self._started += 1

    def _draw(self) -> None:
        """Draw all who start in this round at once, so that a simulation trains them together."""
        trainers, run = self._trainers, self._run
        count = self.quota.to_draw(len(trainers.training), len(self._arrived), self._failed)
        if count <= 0 or not (idle := self._may_try(trainers.idle(self._round))):
            return
        self._draws += 1
        stream = random_stream(self._strategy.seed, f"pacing {self._draws}", self._round)
        self._next.extend(stream.permutation(idle)[:count].tolist())
        self._tries.update(self._next)
        cohort = replace(self._cohort, clients=sorted(self._next))
        to_change = self._staleness.to_change
        trainers.prepare(Dispatch(run, cohort, self._draws, self._in_flight, to_change))

    def _may_try(self, clients: list[int]) -> list[int]:
        """Leave out a client whose update is in the buffer: its state is not yet accepted."""
        return [c for c in clients if c not in self._arrived and self._tries[c] < ATTEMPTS]

    def _take(self, update: Update) -> None:
        client, reason = update.client, update.failure
        if reason is None:
            self._arrived[client] = update
            return
        self._failures[client], self._failed = reason, self._failed + 1
        if reason not in protocol.ABSENCES:
            self._tries[client] = ATTEMPTS
        who = self._run.registry.label(client)
        log.warning("Round %d: client %s is left out: %s", self._round, who, reason)

    def _sum(self, updates: list[Update]) -> Total:
        strategy, weights = self._strategy, [update.examples for update in updates]
        quantizer = quantizer_for(weights, (), strategy.weighting, self._run.largest_loss)
        summation = Summation(quantizer, strategy.upload_form())
        present = strategy.send_to_each([updates[0].client])[0]
        for update in updates:
            change, staleness = self._in_flight.load(update), self._round - update.started
            upload = self._staleness.to_upload(change, present, staleness)
            try:
                summation.add(update.client, Contribution(upload, update.examples, update.loss))
            except OutOfRangeError as error:
                raise RunError(f"The run diverged in round {self._round}: {error}") from error
        return summation.finish()

    def _shortfall(self) -> ShortfallError:
        finding = f"Round {self._round}: {len(self._arrived)} of the {self._needed} updates that it"
        client, reason = min(self._failures.items(), default=(None, "The others are offline."))
        who = "" if client is None else f"Client {self._run.registry.label(client)}: "
        return ShortfallError(f"{finding} needs came. {who}{reason}")
