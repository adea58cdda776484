"""Keeps the state of the round that validation selects, for `personalize` and `init`."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedweave.core.files import make_durable
from fedweave.federation.exchanges.base import ShortfallError
from fedweave.federation.exchanges.evaluation import Saving
from fedweave.federation.requests import BestRounds
from fedweave.federation.state import RunState
from fedweave.server_app.plan import Plan
from fedweave.store.best_models import Candidates
from fedweave.store.served_round import best_checkpoint
from fedweave.store.tensor_files import is_intact, load_bundle, load_metadata, save_bundle


class BestState:
    """Writes the server's state, and has the clients keep the states that go with it."""

    def __init__(self, plan: Plan, run: RunState) -> None:
        self._run, self._strategy, self._transport = run, plan.strategy, plan.transport
        self._files = Candidates(plan.folder.candidates / "server", best_checkpoint(plan.folder))
        found = map(load_metadata, filter(is_intact, self._files.all()))
        self._versions: dict[int, list[int]] = {each["round"]: each["versions"] for each in found}

    def add_candidate(self, server_round: int, best_rounds: BestRounds) -> None:
        """Keep the present state, and delete the earlier ones that cannot be the best."""
        self._versions[server_round] = versions = list(self._run.versions)

        def write(file: Path, durable: bool) -> None:
            metadata = {"kind": "state", "round": server_round, "versions": versions}
            save_bundle(file, self._strategy.state, metadata, durable)

        self._files.add(server_round, best_rounds, write, durable=False)

    def hold(self, best_rounds: BestRounds) -> None:
        """Have the clients keep their states of these rounds, from the next request on."""
        self._run.best_versions = [self._versions[at] for at in best_rounds if at in self._versions]

    def publish(self, best_rounds: BestRounds) -> None:
        self._files.publish(*best_rounds)
        selected, committed = self._versions.get(best_rounds.selected), self._run.committed_versions
        if selected and selected != committed:
            for file in filter(Path.exists, self._transport.state_files(selected)):
                make_durable(file)

    def catch_up(self, clients: Collection[int], last: int, best_rounds: BestRounds) -> set[int]:
        """Have clients that missed the selected round build its model, from its published state.

        Return those that did. A device that first trained after that round keeps its last model.
        """
        run, strategy, file = self._run, self._strategy, self._files.best
        if not (clients and is_intact(file)):
            return set()
        state, noted = load_bundle(file, lazily=True)
        if strategy.personal and not self._transport.clients_read_folder:
            clients = [
                each for each in clients if noted["versions"][each] or not run.versions[each]
            ]
        now = strategy.state, run.versions
        strategy.state, run.versions = state, noted["versions"]
        try:
            saved = self._save(clients, noted["round"], best_rounds)
        finally:
            strategy.state, run.versions = now
        self._save(saved, last, best_rounds)  # since that has replaced their last models too
        return saved

    def _save(
        self, clients: Collection[int], server_round: int, best_rounds: BestRounds
    ) -> set[int]:
        if clients:
            saving = Saving(self._run, server_round, best_rounds, sorted(clients))
            with suppress(ShortfallError):
                return set(saving.collect(self._transport.submit(saving)))
        return set()
