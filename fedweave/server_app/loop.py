"""Plays a run's rounds. A new run is a resume from round 0."""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

from flwr.app import MetricRecord
from flwr.serverapp import Grid

from fedweave.core.files import write_text
from fedweave.federation.exchanges.base import Outcome, ShortfallError
from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.exchanges.statistics import Statistics
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.exchanges.training import Received, Training
from fedweave.federation.privacy import UNPAID
from fedweave.federation.requests import RunOptions
from fedweave.federation.state import RunState
from fedweave.federation.strategy import SummingStrategy
from fedweave.federation.transports.base import Pending
from fedweave.federation.transports.masks import MaskedPending, MaskedSums
from fedweave.federation.untrained import check_serves_untrained
from fedweave.models.start import keep_init, keep_weights
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.server_app.checkpoint import Checkpoints
from fedweave.server_app.costs import Costs, make_clock
from fedweave.server_app.model_saver import ModelSaver
from fedweave.server_app.observers import load_observers
from fedweave.server_app.plan import Plan, foresee_inheritance
from fedweave.server_app.private_run import blaming_noise
from fedweave.server_app.progress import showing_progress
from fedweave.server_app.selection import OFF_SCHEDULE
from fedweave.server_app.summary import warn_of_other_hardware, write_summary
from fedweave.server_app.tracking import Tracker
from fedweave.server_app.uploads import check_enough_to_mask
from fedweave.store.run_folder import RoundRecord
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import build_client_half

Awaited = Pending[Outcome] | MaskedPending[Outcome]

log = logging.getLogger(__name__)


class RoundLoop:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder, self._settings = plan, plan.folder, plan.settings
        self._transport = plan.transport
        self._run = RunState(plan.strategy, _options_of(plan), plan.folder.checkpoint.parent)
        self._checkpoints = Checkpoints(plan, self._run)
        self._run.accountant = self._accountant = PrivacyAccountant.of(plan.settings)
        self._observers = load_observers(plan)
        self._masks = MaskedSums(plan.transport, self._run) if plan.is_masked else None

    def run(self, grid: Grid) -> None:
        done = self._open(grid)
        is_tracked = self._settings.wandb.mode != "disabled"
        with Tracker(self._folder, self._settings) if is_tracked else nullcontext() as tracker:
            with blaming_noise(self._settings.privacy, self._accountant):
                last = self._play_rounds(done, tracker)
            self._models.save_last(last)
            for observer in self._observers:
                observer.after_run()

    def _open(self, grid: Grid) -> int:
        """Meet the clients, and bring the state to the last committed round, which it returns."""
        plan, run, model = self._plan, self._run, self._plan.model
        inherited = foresee_inheritance(plan, plan.partition)
        run.options = run.options.model_copy(update=inherited.run_options)
        run.inherited_versions = inherited.versions or run.inherited_versions
        keep_init(plan.settings)
        keep_weights(plan.settings, model)
        run.registry.is_masked = plan.is_masked
        run.traffic, run.clock = plan.traffic, make_clock(plan)
        self._transport.connect(grid, run, model)
        if self._masks:
            plan.strategy.least_cohort = self._masks.least_cohort()
        run.begin(model.initial)
        if inherited.state is not None:
            plan.strategy.state = inherited.state
        if done := self._checkpoints.restore():
            warn_of_other_hardware(plan)
        else:  # only now is it known what devices hold
            sites = [run.registry.label(each) for each in run.untrained() if run.is_tested(each)]
            check_serves_untrained(plan.strategy, plan.settings.strategy.name, sites)
        if self._masks and not self._is_complete(done):
            check_enough_to_mask(len(run.candidates()), plan.strategy.least_cohort)
            if not done and inherited.state is None:
                self._sum_statistics(self._masks)
        self._models = ModelSaver(plan, run, goes_on=not self._is_complete(done))
        self._costs = Costs(run, plan.folder.read_metrics())
        write_summary(plan, "running")
        return done

    def _sum_statistics(self, masks: MaskedSums) -> None:
        """Ask for the statistics that a masked run's handshake leaves out."""
        if (strategy := self._plan.strategy).statistics_form():
            self._transport.refresh()
            total = masks.submit(Statistics(self._run)).result()
            assert total
            cast(SummingStrategy, strategy).apply_statistics(total)

    def _play_rounds(self, done: int, tracker: Tracker | None) -> int:
        """Play the rounds that are left, and return the number of the last."""
        self._clock = time.perf_counter()
        with self._checkpoints.committing_on_exit(), showing_progress(self._folder, done) as show:
            if not self._is_over(done):
                self._transport.refresh()
                self._queue_training(done + 1)
            while not self._is_over(done):
                record = self._play_round(done := done + 1)
                if tracker:
                    tracker.log(record)
                show(record)
        return done

    def _is_complete(self, done: int) -> bool:
        return done >= self._settings.rounds or (done > 0 and self._plan.strategy.is_complete())

    def _is_over(self, done: int) -> bool:
        if self._is_complete(done):
            return True
        # It ends on an evaluated round, even if a resume has just cut its patience.
        selection = self._models.selection
        return selection.latest == done and selection.is_out_of(self._settings.eval.patience)

    def _play_round(self, server_round: int) -> RoundRecord:
        metrics = self._aggregate(self._training, self._uploads.result())
        metrics |= self._follow_up(metrics)
        # The state now stays as it is until the next uploads, so all that needs it is queued.
        self._transport.refresh()
        is_last, evaluation = self._is_over(server_round), None
        if is_last or server_round % self._settings.eval.every == 0:
            scoring = Evaluation(self._run, server_round, self._models.rounds_for_clients())
            evaluation = self._submit(scoring)
        if is_last:
            self._models.queue_last(server_round)
        else:
            self._queue_training(server_round + 1)
        # A longer run would not score here, so only the summary counts those bytes.
        is_extra = server_round % self._settings.eval.every
        costs = self._costs.of_round(server_round) if is_extra else None
        scores = self._evaluate(evaluation) if evaluation else {}
        costs = costs or self._costs.of_round(server_round)
        return self._commit(server_round, metrics | costs | scores)

    def _queue_training(self, server_round: int) -> None:
        self._training = Training(self._run, self._run.select(server_round))
        self._uploads = self._submit(self._training)
        if self._masks:
            self._prepare_sums(self._masks, server_round)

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
        self._checkpoints.note_state_ahead()
        metrics = _as_json(training.aggregate(uploads))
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
                changed |= strategy.figures()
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
        abandoned = self._folder.masks / f"abandoned-{cohort.server_round}-{cohort.step}"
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

    def _evaluate(self, evaluation: Awaited[MetricRecord]) -> RoundRecord:
        metrics: RoundRecord = {"scored": self._plan.scored, **_as_json(evaluation.result())}
        server_round, failures = evaluation.exchange.server_round, evaluation.exchange.failures
        if server_round % self._settings.eval.every:
            metrics[OFF_SCHEDULE] = True
        if self._observers:
            self._models.save_current(server_round)
        for observer in self._observers:
            observer.after_evaluation(server_round)
        return metrics | ({"unscored": failures} if failures else {})

    def _commit(self, server_round: int, metrics: RoundRecord) -> RoundRecord:
        started, self._clock = self._clock, time.perf_counter()
        record = {"round": server_round, "seconds": self._clock - started, **metrics}
        self._models.consider(record)
        self._folder.append_metrics(record)
        self._checkpoints.commit_if_due(record)
        if self._checkpoints.committed == server_round:
            self._models.note_commit()
        return record


def _options_of(plan: Plan) -> RunOptions:
    return RunOptions(
        seed=plan.strategy.seed,
        transfer=plan.strategy.transfer,
        privacy=plan.strategy.privacy,
        is_masked=plan.is_masked,
        after_training=plan.settings.eval.after_training,
        per_class=plan.settings.counts_each_class,
        frozen=plan.model.frozen,
    )


def _as_json(metrics: MetricRecord) -> RoundRecord:
    """Replace the numbers that JSON lacks, such as NaN, by None."""

    def or_none(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        key: list(map(or_none, value)) if isinstance(value, list) else or_none(value)
        for key, value in metrics.items()
    }
