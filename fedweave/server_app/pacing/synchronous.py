"""Plays rounds that wait for all their clients, under masks or without."""

import logging
from dataclasses import replace
from typing import Any

from fedweave.core.files import write_text
from fedweave.federation.exchanges.base import Outcome, ShortfallError
from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.exchanges.training import Received, Training
from fedweave.federation.figures import server_figures
from fedweave.federation.privacy import UNPAID
from fedweave.federation.requests import BestRounds
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Pending
from fedweave.federation.transports.masks import MaskedPending, MaskedSums
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.server_app.client_selection import ClientSelection
from fedweave.server_app.pacing.base import Scoring, as_json
from fedweave.server_app.plan import Plan
from fedweave.store.run_folder import RoundRecord
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import build_client_half

Awaited = Pending[Outcome] | MaskedPending[Outcome]

log = logging.getLogger(__name__)


class Synchronous:
    def __init__(
        self,
        plan: Plan,
        run: RunState,
        masks: MaskedSums | None,
        accountant: PrivacyAccountant | None,
    ) -> None:
        self._plan, self._settings, self._transport = plan, plan.settings, plan.transport
        self._run, self._masks, self._accountant = run, masks, accountant
        self._selection = None
        if plan.settings.selector.name:
            self._selection = ClientSelection(plan.settings, run, plan.folder.read_metrics())

    def queue(self, server_round: int) -> None:
        self._training = Training(self._run, (self._selection or self._run).select(server_round))
        self._uploads = self._submit(self._training)
        if self._masks:
            self._prepare_sums(self._masks, server_round)

    def gather(self) -> None:
        self._received = self._uploads.result()

    def aggregate(self) -> RoundRecord:
        metrics = self._aggregate(self._training, self._received)
        if self._selection:
            metrics |= self._selection.record(self._training.cohort, self._received.losses)
        del self._received  # or it would be in memory beside the next round's
        return metrics | self._follow_up(metrics)

    def score(self, server_round: int, best_rounds: BestRounds | None) -> Scoring:
        return self._submit(Evaluation(self._run, server_round, best_rounds))

    def stop(self) -> None:
        """Do nothing, since no client is at work between rounds."""

    def _submit(self, exchange: SummingExchange[Outcome]) -> Awaited[Outcome]:
        if self._masks and exchange.contributors:
            return self._masks.submit(exchange)
        return Pending(self._transport, exchange)

    def _prepare_sums(self, masks: MaskedSums, server_round: int) -> None:
        """Prepare the sums that are queued once this round's uploads are in."""
        run, settings = self._run, self._settings
        if server_round == settings.rounds or server_round % settings.eval.every == 0:
            masks.prepare(Evaluation(run, server_round))
        if server_round < settings.rounds and not run.strategy.planned_rounds:
            masks.prepare(Training(run, run.select(server_round + 1)))

    def _aggregate(self, training: Training, uploads: Received) -> RoundRecord:
        metrics = as_json(training.aggregate(uploads))
        metrics |= {"epsilon": self._accountant.epsilon} if self._accountant else {}
        return metrics | ({"failures": training.failures} if training.failures else {})

    def _follow_up(self, so_far: RoundRecord) -> RoundRecord:
        """Play the round's further exchanges, if the strategy has any. Return what they change."""
        strategy, changed = self._plan.strategy, dict[str, Any]()
        for step in range(1, max(1, build_client_half(self._settings.strategy).follow_ups) + 1):
            if not (clients := strategy.follow_up()):
                break
            cohort = replace(self._training.cohort, clients=clients, step=step)
            training = Training(self._run, cohort)
            if (received := self._try_follow_up(training)) is None:
                strategy.abandon()
                changed |= as_json(server_figures(strategy.figures()))
                continue
            metrics, before = self._aggregate(training, received), so_far | changed
            changed |= {key: before[key] + metrics[key] for key in ("bytes_up", "bytes_down")}
            later = {*strategy.figures(), "epsilon", UNPAID}
            changed |= {key: value for key, value in metrics.items() if key in later}
            if failures := dict(sorted((training.failures | before.get("failures", {})).items())):
                changed |= {"failures": failures, "failed": len(failures)}
        return changed

    def _try_follow_up(self, training: Training) -> Received | None:
        """Return what a follow-up gave, or None if the strategy is to do without it."""
        cohort = training.cohort
        # A later step may have summed the same without the lost client, so a resume must not retry.
        abandoned = self._plan.folder.masks / f"abandoned-{cohort.server_round}-{cohort.step}"
        if abandoned.exists():
            return None
        try:
            return self._submit(training).result()
        except ShortfallError as error:
            if type(self._plan.strategy).abandon is ServerHalf.abandon:
                raise
            log.warning("%s. The round goes on without this exchange.", error)
        if self._masks and not self._transport.clients_read_folder:
            write_text(abandoned, "")
        return None
