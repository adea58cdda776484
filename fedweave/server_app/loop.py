"""The round loop. A new run is a resume from round 0."""

import logging
import math
import time
from typing import Any, TypeVar

from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from fedweave.federation import protocol
from fedweave.run_folder import RoundRecord, RunFolder
from fedweave.server_app import sign_stability
from fedweave.server_app.checkpoint import Checkpoints, check_resumable
from fedweave.server_app.console import also_warning
from fedweave.server_app.devices import Devices
from fedweave.server_app.ledger import Ledger
from fedweave.server_app.nodes import SimulatedNodes
from fedweave.server_app.plan import Plan, reopen_run
from fedweave.server_app.progress import show_result, showing_progress
from fedweave.server_app.summary import scored_label, warn_of_other_hardware, write_summary
from fedweave.server_app.survey import complete_settings
from fedweave.server_app.tracking import Tracker
from fedweave.strategies.base.exchange import Exchange, NoQuorumError, Saving, Scoring, Training
from fedweave.training.threads import using_threads

Outcome = TypeVar("Outcome")
Kind = TypeVar("Kind", bound=Training | Scoring)

ATTEMPTS = 3  # at a round that too few clients were there for

log = logging.getLogger(__name__)


def serve(grid: Grid, folder: RunFolder) -> None:
    """Carry the run in `folder` on to its last round."""
    into_log = logging.FileHandler(
        folder.warnings, encoding="utf-8", delay=True, errors="backslashreplace"
    )
    with folder.locked(), also_warning(into_log), using_threads(1):
        plan = reopen_run(folder, complete_settings(grid, folder))
        check_resumable(folder, plan)
        try:
            RoundLoop(grid, folder, plan).run()
        except KeyboardInterrupt:
            write_summary(folder, plan, "interrupted")
            raise
        except Exception as error:
            write_summary(folder, plan, "failed", error=str(error) or repr(error))
            raise
        write_summary(folder, plan, "finished")
    show_result(folder)


class RoundLoop:
    def __init__(self, grid: Grid, folder: RunFolder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._settings, self._strategy = plan.settings, plan.strategy
        on_devices, privacy = plan.settings.dataset.is_on_devices, plan.settings.privacy
        self._nodes = Devices(grid, folder, plan) if on_devices else SimulatedNodes(grid, plan)
        self._ledger = Ledger(folder, privacy) if privacy.noise_multiplier else None
        self._checkpoints = Checkpoints(folder, plan)
        # The round that both the state and the log are at; None while the state is ahead.
        self._settled: int | None = None
        # What went out along with the latest scoring.
        self._sent_ahead: Training | Saving | None = None

    def run(self) -> None:
        folder, plan = self._folder, self._plan
        self._strategy.scratch = folder.checkpoint.parent
        self._nodes.open()
        self._checkpoints.restore()
        if self._checkpoints.committed:
            warn_of_other_hardware(folder, plan)
        write_summary(folder, plan, "running")
        tracker, succeeded = Tracker(folder, self._settings), False
        try:
            self._play_all(tracker)
            self._save_results(self._settings.rounds)
            if self._settings.eval.sign_stability:
                sign_stability.write_results(folder, plan)
            succeeded = True
        finally:
            tracker.finish(succeeded)

    def _play_all(self, tracker: Tracker) -> None:
        done, clock = self._checkpoints.committed, time.perf_counter()
        try:
            with showing_progress(self._folder, done) as show:
                for server_round in range(done + 1, self._settings.rounds + 1):
                    figures = self._train(server_round) | self._score(server_round)
                    started, clock = clock, time.perf_counter()
                    record = {"round": server_round, "seconds": clock - started, **figures}
                    self._folder.append_metrics(record)
                    self._settled = server_round
                    self._checkpoints.commit_if_due(server_round)
                    tracker.log(record)
                    show(record)
        finally:
            if self._settled:
                self._checkpoints.commit(self._settled)

    def _train(self, server_round: int) -> RoundRecord:
        training = self._next(Training, server_round)
        uploads = self._carry_out(training)
        self._settled = None
        if self._ledger:
            self._ledger.spend(training.rate)
        record = _plain(training.apply(uploads))
        record |= {"epsilon": self._ledger.epsilon} if self._ledger else {}
        return record | ({"failures": training.failures} if training.failures else {})

    def _score(self, server_round: int) -> RoundRecord:
        is_last = server_round == self._settings.rounds
        if server_round % self._settings.eval.every and not is_last:
            return {}
        scoring = self._next(Scoring, server_round)
        if isinstance(self._nodes, Devices):  # where it is the number of messages that takes time
            self._sent_ahead = (
                self._next(Saving, server_round)
                if is_last
                else self._next(Training, server_round + 1)
            )
            self._nodes.send_together(scoring, self._sent_ahead)
        record = {"scored": scored_label(self._plan), **_plain(self._carry_out(scoring))}
        if self._settings.eval.sign_stability:
            self._save_results(server_round)
            sign_stability.note_round(self._folder, self._plan, server_round)
        return record | ({"unscored": scoring.failures} if scoring.failures else {})

    def _save_results(self, server_round: int) -> None:
        strategy = self._strategy
        if (model := strategy.global_model()) is not None:
            as_scored = protocol.as_received(model, strategy.transfer)
            self._plan.model.save(as_scored, self._folder.global_model, server_round)
        if (mixing := strategy.mixing()) is not None:
            self._folder.write_mixing(mixing.numpy())
        if strategy.personal or isinstance(self._nodes, Devices):
            self._carry_out(saving := self._next(Saving, server_round))
            for client in saving.failures:  # or an earlier round's would pass for this one's
                self._folder.client_model(client).unlink(missing_ok=True)

    def _next(self, kind: type[Kind], server_round: int) -> Kind:
        ahead, self._sent_ahead = self._sent_ahead, None
        if isinstance(ahead, kind):
            return ahead
        self._nodes.look_around()
        scoring_points = (
            {protocol.AFTER_TRAINING: True} if self._settings.eval.after_training else {}
        )
        config = ConfigRecord({**self._nodes.config, **scoring_points})
        return kind(self._strategy, server_round, config)

    def _carry_out(self, exchange: Exchange[Outcome]) -> Outcome:
        while True:
            try:
                outcome = exchange.collect(self._nodes.deliver(exchange))
            except NoQuorumError as error:
                if exchange.attempt == ATTEMPTS:
                    raise
                log.warning("%s. They are asked again.", error)
                exchange.attempt += 1
                self._nodes.wait_for(exchange.failures)
            else:
                self._nodes.note_failures(exchange.failures)
                return outcome


def _plain(metrics: MetricRecord) -> dict[str, Any]:
    """JSON has no NaN."""

    def or_none(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        key: list(map(or_none, value)) if isinstance(value, list) else or_none(value)
        for key, value in metrics.items()
    }
