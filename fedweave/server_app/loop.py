"""Plays a run's rounds. A new run is a resume from round 0."""

import time
from contextlib import nullcontext
from typing import cast

from flwr.serverapp import Grid

from fedweave.federation.codecs.folder_shelf import FolderShelf
from fedweave.federation.exchanges.statistics import Statistics
from fedweave.federation.pacing.in_flight import InFlight
from fedweave.federation.state import RunState
from fedweave.federation.strategy import SummingStrategy
from fedweave.federation.transports.masks import MaskedSums
from fedweave.federation.untrained import check_serves_untrained
from fedweave.models.start import keep_init, keep_weights
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.server_app.checkpoint import Checkpoints
from fedweave.server_app.costs import Costs, make_clock
from fedweave.server_app.model_saver import ModelSaver
from fedweave.server_app.observers import load_observers
from fedweave.server_app.pacing.base import Pacing, Scoring, as_json
from fedweave.server_app.pacing.paced import PacedDevices, PacedSimulation
from fedweave.server_app.pacing.synchronous import Synchronous
from fedweave.server_app.plan import Plan, foresee_inheritance
from fedweave.server_app.private_run import blaming_noise
from fedweave.server_app.progress import showing_progress
from fedweave.server_app.selection import OFF_SCHEDULE
from fedweave.server_app.summary import warn_of_other_hardware, write_summary
from fedweave.server_app.tracking import Tracker
from fedweave.server_app.uploads import check_enough_to_mask
from fedweave.store.run_folder import RoundRecord
from fedweave.training.tasks import task_of


class RoundLoop:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder, self._settings = plan, plan.folder, plan.settings
        self._transport = plan.transport
        scratch, shelf = plan.folder.checkpoint.parent, FolderShelf(plan.folder)
        self._run = RunState(plan.strategy, plan.options, scratch, shelf, task_of(plan.model.data))
        self._in_flight = InFlight(plan.folder.in_flight, self._run)
        self._checkpoints = Checkpoints(plan, self._run, self._in_flight)
        self._run.accountant = self._accountant = PrivacyAccountant.of(plan.settings)
        self._observers = load_observers(plan)
        recipe = plan.settings.train
        self._masks = MaskedSums(plan.transport, self._run, recipe) if plan.is_masked else None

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
        self._pacing = self._choose_pacing()
        write_summary(plan, "running")
        return done

    def _choose_pacing(self) -> Pacing:
        if not self._settings.pacing.key:
            return Synchronous(self._plan, self._run, self._masks, self._accountant)
        paced = PacedDevices if self._settings.dataset.is_on_devices else PacedSimulation
        return paced(self._plan, self._run, self._in_flight)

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
                self._pacing.queue(done + 1)
            while not self._is_over(done):
                record = self._play_round(done := done + 1)
                if tracker:
                    tracker.log(record)
                show(record)
        self._pacing.stop()  # if it ended by patience, a further round has begun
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
        pacing = self._pacing
        pacing.gather()
        self._checkpoints.note_state_ahead()
        metrics = pacing.aggregate()
        # The state now stays as it is until the next uploads, so all that needs it is queued.
        self._transport.refresh()
        is_last, evaluation = self._is_over(server_round), None
        if is_last:
            pacing.stop()
        if is_last or server_round % self._settings.eval.every == 0:
            evaluation = pacing.score(server_round, self._models.rounds_for_clients())
        if is_last:
            self._models.queue_last(server_round)
        else:
            pacing.queue(server_round + 1)
        # A longer run would not score here, so only the summary counts those bytes.
        is_extra = server_round % self._settings.eval.every
        costs = self._costs.of_round(server_round) if is_extra else None
        scores = self._evaluate(evaluation) if evaluation else {}
        costs = costs or self._costs.of_round(server_round)
        return self._commit(server_round, metrics | costs | scores)

    def _evaluate(self, evaluation: Scoring) -> RoundRecord:
        metrics: RoundRecord = {"scored": self._plan.scored, **as_json(evaluation.result())}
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
