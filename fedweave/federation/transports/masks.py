"""Takes a run's masked sums through their steps, in as few trips to the clients as it can.

A sum has five steps: keys, shares, uploads, confirmations and releases. The last is needed only
after a loss. Where trips are dear, all open sums travel together, and the keys and shares of the
next round's sums ride along. A round then takes two trips.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from fedweave.core.settings.run import Recipe
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.exchanges.agreement import Agreement
from fedweave.federation.exchanges.base import NoQuorumError, Outcome, ShortfallError
from fedweave.federation.exchanges.compressed_sum import CompressedSum, UnfitSumError
from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.exchanges.masked import Attempt, Leg, MaskedUploads, Step
from fedweave.federation.exchanges.statistics import Statistics
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.exchanges.training import Training
from fedweave.federation.mask_messages import (
    HANDSHAKE_SLOT,
    agreement_slot,
    scores_slot,
    training_slot,
)
from fedweave.federation.masking import Ask, Roster, Setup, Slot, TooFewError, threshold
from fedweave.federation.registry import needed_for
from fedweave.federation.score_sheet import SPLITS
from fedweave.federation.state import RunState
from fedweave.federation.summation import Total
from fedweave.federation.transports.base import ATTEMPTS, Transport
from fedweave.federation.transports.walks import Result, Steps, Wait, Walk

NOT_IN_ROSTER = "it is not in the roster"

log = logging.getLogger(__name__)


class MaskedPending(Generic[Outcome]):
    """Holds a masked exchange that is under way, and gives its outcome when that is needed."""

    def __init__(self, sums: "MaskedSums", exchange: SummingExchange[Outcome]) -> None:
        self.exchange, self._sums = exchange, sums
        self.walk = Walk(sums.steps_of(exchange))

    def result(self) -> Outcome:
        exchange = self.exchange
        if (total := self._sums.finish(self.walk)) is None:
            return exchange.give_up()
        exchange.unmask = lambda _: total
        try:
            return exchange.collect(())
        finally:
            exchange.unmask = None  # which frees the total


class MaskedSums:
    def __init__(self, transport: Transport, run: RunState, recipe: Recipe) -> None:
        self._transport, self._run, self._registry = transport, run, run.registry
        self._recipe = recipe
        self._open: list[Walk[Any]] = []
        self._prepared: dict[Slot, Walk[Attempt]] = {}
        self._latest: Roster | None = None

    def least_cohort(self) -> int:
        """Count the fewest clients that can form a sum."""
        return threshold(0, len(self._roster()))

    def submit(self, exchange: SummingExchange[Outcome]) -> MaskedPending[Outcome]:
        """Open a sum. The strategy's state must not change until its result is taken."""
        pending = MaskedPending(self, exchange)
        self._open.append(pending.walk)
        return pending

    def prepare(self, like: SummingExchange[Any]) -> None:
        """Have the keys and shares of a later sum ride along, if that saves trips."""
        if self._transport.trips_are_dear:
            walk = self._prepared[_slot_of(like)] = Walk(self._deal(like, []))
            self._open.append(walk)

    def finish(self, walk: Walk[Result]) -> Result | None:
        """Make trips until this sum is over."""
        transport = self._transport
        while not walk.is_over:
            if isinstance(wait := walk.next, Wait):
                log.warning("%s. They are asked again.", wait.why)
                transport.refresh(awaited=wait.clients)
                walk.advance()
            else:
                self._travel(self._open if transport.trips_are_dear else [walk])
        self._open = [each for each in self._open if not each.is_over]
        transport.forget_sums()
        result, walk.result = walk.result, None
        if walk.error:
            raise walk.error
        return result

    def _travel(self, walks: list[Walk[Any]]) -> None:
        for walk in walks:
            if not walk.is_begun:
                walk.advance()
        legs = [(walk, walk.next) for walk in walks if isinstance(walk.next, Leg)]
        for leg, replies in [(leg, self._transport.submit(leg)) for _, leg in legs]:
            for reply in replies:
                leg.take(reply)
        for walk, _ in legs:
            walk.advance()

    def steps_of(self, exchange: SummingExchange[Any]) -> Steps[Total | None]:
        """Yield the trips of a sum, and return its total. None passes over the exchange."""
        exchange.unmask, compressed = _not_yet, None
        if isinstance(exchange, Training) and self._run.options.is_compressed:
            compressed = CompressedSum(self._run, exchange, self._recipe)
        survivors, lost = tuple[int, ...](), dict[int, str]()
        while True:
            try:
                uploads, asks = yield from self._gather(exchange, compressed, survivors)
            except BoundError as error:
                self._pass_over(exchange, str(error))
                return None
            attempt, survivors = uploads.attempt, uploads.attempt.sum.survivors
            for client in set(exchange.contributors) - set(survivors):
                reason = attempt.failures.get(client) or self._absence(client, attempt)
                exchange.reject(client, lost.setdefault(client, reason))
            if isinstance(exchange, Evaluation) and self._would_expose(exchange, survivors):
                return None
            # Confirming binds the clients to these survivors, so no later try has others.
            yield from self._insist(exchange, attempt, asks)
            yield from self._insist(exchange, attempt, attempt.sum.ask_releases())
            exact = uploads.exact_total(arrays := attempt.sum.total())
            try:
                return compressed.completed(exact, arrays) if compressed else exact
            except UnfitSumError as error:
                log.warning(
                    "Round %d: the compressed sum %s. The same clients are asked again.",
                    *(exchange.server_round, error),
                )

    def _gather(
        self, exchange: SummingExchange[Any], compressed: CompressedSum | None, bound: Sequence[int]
    ) -> Steps[tuple[MaskedUploads, Mapping[int, Ask]]]:
        """Gather enough uploads, with fresh masks for each try, and ask to have them confirmed.

        If the sum has been opened before, `bound` lists its survivors, who are all needed.
        """
        prepared = self._take_prepared(exchange)
        while True:
            tried = [prepared] if prepared else []
            try:
                attempt = prepared or (yield from self._deal(exchange, tried, bound))
                ring = compressed.next_ring() if compressed else None
                recipe = self._transport.recipe()
                yield (uploads := MaskedUploads(self._run, attempt, exchange, recipe, ring))
                return uploads, attempt.sum.ask_confirmations()
            except TooFewError as error:
                shortfall = self._shortfall(exchange, tried[-1], error)
            if exchange.attempt == ATTEMPTS or not isinstance(shortfall, NoQuorumError):
                raise BoundError(_gone(tried[-1].failures)) if tried[-1].is_bound else shortfall
            self._transport.refresh()
            is_redrawn = not tried[-1].is_bound and exchange.replace_offline()
            yield Wait([] if is_redrawn else list(tried[-1].failures), str(shortfall))
            exchange.attempt, prepared = exchange.attempt + 1, None

    def _deal(
        self, exchange: SummingExchange[Any], tried: list[Attempt], bound: Sequence[int] = ()
    ) -> Steps[Attempt]:
        """Have a cohort make keys and share its secrets. Each attempt is added to `tried`."""
        roster = self._roster()
        setup = first = self._setup(exchange, roster)
        if is_bound := bool(bound):
            if gone := set(bound) - roster.keys.keys():
                raise BoundError(_gone(gone))
            setup = Setup.new(first.run, first.slot, bound, least=len(bound))
        for _ in range(ATTEMPTS):
            tried.append(attempt := Attempt(setup, roster, is_bound))
            keys = attempt.sum.ask_keys(with_roster=not self._transport.clients_read_folder)
            yield Step(self._run, attempt, exchange, keys)
            if (again := attempt.sum.retry()) is None:
                break
            # They confirmed survivors before the run was resumed, and accept no others.
            if gone := set(again.cohort) - set(first.cohort):
                raise BoundError(_gone(gone))
            if len(again.cohort) < first.least:
                raise BoundError(f"its sum is bound to fewer than {first.least} clients")
            is_bound |= (again.cohort, again.least) != (first.cohort, first.least)
            setup = again
        yield Step(self._run, attempt, exchange, attempt.sum.ask_shares())
        if len(attempt.present) < attempt.sum.needed:
            raise TooFewError("Too few clients shared their keys.")
        return attempt

    def _insist(
        self, exchange: SummingExchange[Any], attempt: Attempt, asks: Mapping[int, Ask]
    ) -> Steps[None]:
        """Ask for confirmations or releases, and those who are absent again while too few came."""
        for tries in range(1, ATTEMPTS + 1):
            if asks:
                yield Step(self._run, attempt, exchange, asks)
            failures = {c: attempt.failures[c] for c in asks if c in attempt.failures}
            for client, reason in failures.items():
                self._registry.on_failure(client, reason)
            if attempt.sum.has_enough or not failures:
                return
            client, reason = min(failures.items())
            why = (
                f"Round {exchange.server_round}: too few clients are left to take the masks off "
                f"the sum. Client {self._registry.label(client)}: {reason}"
            )
            asks = {c: asks[c] for c in failures if failures[c] in protocol.ABSENCES}
            if tries == ATTEMPTS or not asks:
                raise RunError(why)
            yield Wait(list(asks), why)

    def _setup(self, exchange: SummingExchange[Any], roster: Roster) -> Setup:
        joined = self._registry.joined
        cohort = [c for c in exchange.contributors if c in joined and c in roster.keys]
        online = [client for client in cohort if client not in self._registry.offline]
        # Offline clients leave the cohort only where they alone would deny it a majority.
        fewest = max(threshold(len(online), len(roster)), exchange.needed())
        if fewest <= len(online) < threshold(len(cohort), len(roster)):
            cohort = online
        # The quorum is part of it, since a sum that has been opened cannot be asked for again.
        least = max(threshold(len(cohort), len(roster)), exchange.needed())
        if len(cohort) < least:
            raise ShortfallError(
                f"Round {exchange.server_round}: a masked sum needs {least} clients, and only "
                f"{len(cohort)} can take part."
            )
        return Setup.new(self._transport.run_name, _slot_of(exchange), cohort, least)

    def _roster(self) -> Roster:
        """Return the fleet's latest roster, unless that would only stop a run of two devices."""
        had, now = self._latest, self._transport.roster()
        if had is not None and len(had) == 2:
            is_grown = had.keys.items() <= now.keys.items()
            now = had if is_grown and self._registry.joined.keys() <= had.keys.keys() else now
        elif had is not None and len(now) == 2:
            log.warning("Two devices are left, so each can work out the other's update.")
        self._latest = now
        return now

    def _would_expose(self, exchange: Evaluation, survivors: Sequence[int]) -> bool:
        """Tell whether a client that keeps its scores to itself is alone with a split's images."""
        members = self._registry.clients
        for split in SPLITS:
            holders = [client for client in survivors if getattr(members[client], split)]
            if len(holders) == 1 and not members[holders[0]].shares_scores:
                log.warning(
                    "Round %d is not scored: the sum would hold only the scores of client %s, "
                    "which keeps them to itself.",
                    *(exchange.server_round, self._registry.label(holders[0])),
                )
                return True
        return False

    def _take_prepared(self, exchange: SummingExchange[Any]) -> Attempt | None:
        """Return the attempt that was prepared, unless it would leave out a client that is here."""
        if (walk := self._prepared.pop(_slot_of(exchange), None)) is None:
            return None
        attempt, offline = walk.result, self._registry.offline
        walk.next, walk.is_over = None, True
        if attempt is None or not attempt.failures.keys() <= offline:
            return None
        roster, had = self._roster(), attempt.sum.setup
        now = self._setup(exchange, roster)
        is_same = (attempt.roster, had.cohort, had.least) == (roster, now.cohort, now.least)
        return attempt if is_same and len(attempt.present - offline) >= had.least else None

    def _absence(self, client: int, attempt: Attempt) -> str:
        """Say why a client was not in the cohort."""
        if client in self._registry.offline or client not in self._registry.joined:
            return protocol.OFFLINE
        return protocol.DROPPED_OUT if client in attempt.roster.keys else NOT_IN_ROSTER

    def _shortfall(
        self, exchange: SummingExchange[Any], attempt: Attempt, error: TooFewError
    ) -> RunError:
        """Word why an attempt failed. It is a `NoQuorumError` if another try could mend that."""
        failures, needed = dict(sorted(attempt.failures.items())), attempt.sum.needed
        for client, reason in failures.items():
            self._registry.on_failure(client, reason)
        left, cohort = len(attempt.present), len(attempt.sum.setup.cohort)
        quorum = self._run.strategy.quorum
        is_quorum = isinstance(exchange, Training) and needed == needed_for(quorum, cohort)
        rule = f"quorum={quorum}" if is_quorum else "a masked sum"
        finding = f"{left} of {cohort} answered, and {rule} needs {needed}."
        finding = finding if left < needed else str(error)
        # A device that gained data or lost a file is mended by its next handshake.
        passing = sum(not reason.endswith(protocol.DIVERGED) for reason in failures.values())
        kind = NoQuorumError if passing and left + passing >= needed else ShortfallError
        client, reason = next(iter(failures.items()))
        who, reason = self._registry.label(client), self._registry.explain(client, reason)
        return kind(f"Round {exchange.server_round}: {finding} Client {who}: {reason}")

    def _pass_over(self, exchange: SummingExchange[Any], why: str) -> None:
        """Do without a sum that can never be opened, unless the next would differ by a client."""
        text = f"Round {exchange.server_round} cannot be played again: {why}."
        if isinstance(exchange, Statistics | Agreement) or (
            isinstance(exchange, Training) and self._run.strategy.planned_rounds
        ):
            raise RunError(f"{text} Resume the run with all its devices, or start a new one.")
        lost = "its updates" if isinstance(exchange, Training) else "its scores"
        log.warning("%s The run goes on without %s.", text, lost)


class BoundError(RunError):
    """The clients have confirmed a list of survivors that cannot be had again."""


def _gone(clients: Mapping[int, str] | set[int]) -> str:
    return f"its masked sum was opened with client {min(clients)}, and may not be without it"


def _not_yet(clients: list[int]) -> Total:
    raise RuntimeError("The masked sum is not complete.")


def _slot_of(exchange: SummingExchange[Any]) -> Slot:
    if isinstance(exchange, Training):
        return training_slot(exchange.server_round, exchange.cohort.step)
    if isinstance(exchange, Agreement):
        return agreement_slot(exchange.request.step)
    return (
        HANDSHAKE_SLOT if isinstance(exchange, Statistics) else scores_slot(exchange.server_round)
    )
