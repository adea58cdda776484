"""The round loop. A new run is a resume from round 0."""

import logging
import math
import time
from contextlib import nullcontext
from typing import Any, TypeVar

from flwr.app import MetricRecord
from flwr.serverapp import Grid

from fedweave.federation import protocol
from fedweave.federation.accountant import PrivacyAccountant
from fedweave.federation.exchange import Evaluation, Exchange, NoQuorumError, Saving, Training
from fedweave.federation.state import RunState
from fedweave.federation.strategy import Upload
from fedweave.run_folder import RoundRecord
from fedweave.server_app import sign_stability
from fedweave.server_app.checkpoint import Checkpoints
from fedweave.server_app.plan import Plan, warn_of_first_reading
from fedweave.server_app.progress import showing_progress
from fedweave.server_app.summary import warn_of_other_hardware, write_summary
from fedweave.server_app.tracking import Tracker

Outcome = TypeVar("Outcome")

ATTEMPTS = 3  # at an exchange that too few clients were there for

log = logging.getLogger(__name__)


class RoundLoop:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder, self._settings = plan, plan.folder, plan.settings
        self._transport, self._scored = plan.transport, plan.scored
        config = {protocol.AFTER_TRAINING: True} if plan.settings.eval.after_training else {}
        self._run = RunState(plan.strategy, config, scratch=plan.folder.checkpoint.parent)
        self._checkpoints = Checkpoints(plan, self._run)
        self._accountant = PrivacyAccountant.of(plan.settings)
        self._training: Training | None = None

    def run(self, grid: Grid) -> None:
        plan = self._plan
        self._transport.connect(grid, self._run, plan.model)
        self._run.begin(plan.model.initial)
        self._final_saving = Saving(self._run, self._settings.rounds)
        if done := self._checkpoints.restore():
            warn_of_other_hardware(plan)
        warn_of_first_reading(plan)
        write_summary(plan, "running")
        is_tracked = self._settings.wandb.mode != "disabled"
        with Tracker(plan.folder, plan.settings) if is_tracked else nullcontext() as tracker:
            self._play_rounds(done, tracker)
            self._save_models(self._final_saving)
            if self._settings.eval.sign_stability:
                sign_stability.write_results(plan)

    def _play_rounds(self, done: int, tracker: Tracker | None) -> None:
        self._clock = time.perf_counter()
        with self._checkpoints.committing_on_exit(), showing_progress(self._folder, done) as show:
            for server_round in range(done + 1, self._settings.rounds + 1):
                record = self._play_round(server_round)
                if tracker:
                    tracker.log(record)
                show(record)

    def _play_round(self, server_round: int) -> RoundRecord:
        training = self._select(server_round)
        metrics = self._aggregate(training, self._send_and_collect(training))
        metrics |= self._evaluate(server_round)
        return self._commit(server_round, metrics)

    def _select(self, server_round: int) -> Training:
        """Once for each round, though the evaluation before it asks too."""
        if self._training is None or self._training.server_round != server_round:
            self._transport.refresh()
            self._training = Training(self._run, self._run.select(server_round))
        return self._training

    def _send_and_collect(
        self, exchange: Exchange[Outcome], upcoming: Exchange[Any] | None = None
    ) -> Outcome:
        while True:
            try:
                return exchange.collect(self._transport.send(exchange, upcoming))
            except NoQuorumError as error:
                if exchange.attempt == ATTEMPTS:
                    raise
                log.warning("%s. They are asked again.", error)
                exchange.attempt, upcoming = exchange.attempt + 1, None
                self._transport.refresh(awaited=exchange.failures)

    def _aggregate(self, training: Training, uploads: list[Upload]) -> RoundRecord:
        self._checkpoints.note_state_ahead()
        if self._accountant:
            self._accountant.spend(training.cohort.rate)
        metrics = _as_json(training.aggregate(uploads))
        metrics |= {"epsilon": self._accountant.epsilon} if self._accountant else {}
        return metrics | ({"failures": training.failures} if training.failures else {})

    def _evaluate(self, server_round: int) -> RoundRecord:
        is_last = server_round == self._settings.rounds
        if server_round % self._settings.eval.every and not is_last:
            return {}
        self._transport.refresh()
        evaluation = Evaluation(self._run, server_round)
        upcoming = self._final_saving if is_last else self._select(server_round + 1)
        metrics = {"scored": self._scored, **_as_json(self._send_and_collect(evaluation, upcoming))}
        if self._settings.eval.sign_stability:
            self._save_models(Saving(self._run, server_round))
            sign_stability.note_round(self._plan, server_round)
        return metrics | ({"unscored": evaluation.failures} if evaluation.failures else {})

    def _commit(self, server_round: int, metrics: RoundRecord) -> RoundRecord:
        started, self._clock = self._clock, time.perf_counter()
        record = {"round": server_round, "seconds": self._clock - started, **metrics}
        self._folder.append_metrics(record)
        self._checkpoints.commit_if_due(record)
        return record

    def _save_models(self, saving: Saving) -> None:
        strategy, folder = self._plan.strategy, self._folder
        if (model := strategy.global_model()) is not None:
            as_scored = protocol.as_received({"model": model}, strategy.transfer)["model"]
            self._plan.model.save(as_scored, folder.global_model, saving.server_round)
        if (mixing := strategy.mixing()) is not None:
            folder.write_mixing(mixing.numpy())
        if strategy.personal or not self._transport.clients_read_folder:
            self._transport.refresh()
            self._send_and_collect(saving)
            for client in saving.failures:  # or an earlier round's would pass for this one's
                folder.client_model(client).unlink(missing_ok=True)


def _as_json(metrics: MetricRecord) -> RoundRecord:
    """JSON has no NaN."""

    def or_none(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        key: list(map(or_none, value)) if isinstance(value, list) else or_none(value)
        for key, value in metrics.items()
    }
