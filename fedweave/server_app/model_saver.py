"""Decides which models a run saves: the last round's, and those that validation selects."""

import logging
from typing import cast

from fedweave.federation import protocol
from fedweave.federation.exchanges.evaluation import Saving
from fedweave.federation.replies import Saved
from fedweave.federation.requests import BestRounds
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Pending
from fedweave.server_app.best_state import BestState
from fedweave.server_app.conclusion import conclude
from fedweave.server_app.plan import Plan
from fedweave.server_app.selection import Selection
from fedweave.store.best_models import ModelHistory, Write
from fedweave.store.run_folder import RoundRecord

Savings = dict[int, Saved]  # by client

log = logging.getLogger(__name__)


class ModelSaver:
    """Selects the best round, saves the global model, and tells the clients what to keep.

    It is built once the run is at its last committed round.
    """

    def __init__(self, plan: Plan, run: RunState, goes_on: bool) -> None:
        self._plan, self._run, self._folder = plan, run, plan.folder
        self.selection = Selection.among(
            plan.folder.read_metrics(), plan.settings.eval.ties, goes_on
        )
        self._committed = self.selection.round  # the selection that a resume would go back to
        self._global = ModelHistory(plan.folder, plan.folder.global_model)
        self._clients_save = plan.strategy.personal or not plan.transport.clients_read_folder
        self._queued: dict[BestRounds, Pending[Savings]] = {}  # the last saving, sent ahead
        self._state = BestState(plan, run)
        self._state.hold(self._running_rounds() if goes_on else self._final_rounds())

    def rounds_for_clients(self) -> BestRounds | None:
        """Name the rounds whose models the clients keep at an evaluation, if they keep any.

        They also keep the model that they score, since only later is it known to be the best.
        """
        is_validated = any(member.validation for member in self._plan.strategy.members)
        keeps = self._clients_save and is_validated
        return self._running_rounds() if keeps else None

    def consider(self, record: RoundRecord) -> None:
        """Take in a finished round, and keep its state and global model if it is the best.

        The record gains how it compared with the best round, if their clients differ.
        """
        before, server_round = self._running_rounds(), record["round"]
        record |= self.selection.compare(record)
        self.selection.consider(record)
        if self.selection.round != server_round:
            return
        if write := self._global_writer(server_round):
            self._global.candidates.add(server_round, before, write, durable=False)
        self._state.add_candidate(server_round, before)
        self._state.hold(self._running_rounds())

    def note_commit(self) -> None:
        self._committed = self.selection.round
        self._state.hold(self._running_rounds())

    def queue_last(self, last: int) -> None:
        """Queue the clients' last saving. It is done again if that round proves to be the best."""
        if self._clients_save:
            best_rounds = self._final_rounds()
            self._queued[best_rounds] = self._submit(last, best_rounds)

    def save_last(self, last: int) -> None:
        """Save the models of the run's last round, and those of the selected one."""
        best_rounds = self._final_rounds()
        self._state.hold(best_rounds)
        self._state.publish(best_rounds)
        unsaved = self._save(last, best_rounds, self._queued.get(best_rounds))
        if not self._plan.transport.clients_read_folder:
            conclude(self._plan, self._run, last, unsaved)

    def save_current(self, server_round: int) -> None:
        """Save the models of a round within the run, for an observer to read."""
        self._save(server_round, BestRounds())

    def _running_rounds(self) -> BestRounds:
        return BestRounds(self.selection.round, self._committed)

    def _final_rounds(self) -> BestRounds:
        selection = self.selection
        # A longer run does not evaluate there, so one that is given more needs the best before.
        is_extra = selection.round % self._plan.settings.eval.every
        return BestRounds(selection.round, selection.previous if is_extra else 0)

    def _submit(self, server_round: int, best_rounds: BestRounds) -> Pending[Savings]:
        return Pending(self._plan.transport, Saving(self._run, server_round, best_rounds))

    def _save(
        self, server_round: int, best_rounds: BestRounds, queued: Pending[Savings] | None = None
    ) -> list[int]:
        """Save the models, and list the clients that failed to."""
        unsaved: list[int] = []
        if (mixing := self._plan.strategy.mixing()) is not None:
            self._folder.write_mixing(mixing.numpy())
        write = self._global_writer(server_round)
        is_whole = not write or self._global.finish(server_round, best_rounds, write)
        if self._clients_save:
            self._plan.transport.refresh()
            if queued and cast(Saving, queued.exchange).missed_one_who_is_back():
                queued = None  # it went ahead of the scoring, for which the device has returned
            saving = queued or self._submit(server_round, best_rounds)
            lacking = {client for client, saved in saving.result().items() if not saved.has_best}
            missed = lacking.intersection(map(int, self.selection.record.get("unscored", ())))
            lacking -= self._state.catch_up(missed, server_round, best_rounds)
            is_whole &= not lacking
            if lacking and not self._plan.transport.clients_read_folder:
                log.warning("Devices %s keep the model of the last round.", sorted(lacking))
            unsaved += saving.exchange.failures
            for file in map(self._folder.client_model, unsaved):
                ModelHistory(self._folder, file).finish_without_last(best_rounds)
        if not is_whole:
            selected = best_rounds.selected
            log.warning("Some models of the selected round, %d, were not kept.", selected)
        return unsaved

    def _global_writer(self, server_round: int) -> Write | None:
        """Return what writes the global model as the clients receive it, if there is one."""
        model, strategy = self._plan.model, self._plan.strategy
        if (exact := strategy.global_model()) is None:
            return None
        if self._run.downlink:
            weights = self._run.downlink.as_received("model", exact)
        else:
            weights = protocol.as_received({"model": exact}, strategy.transfer)["model"]
        return lambda file, durable: model.save(weights, file, server_round, durable=durable)
