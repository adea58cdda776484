"""Has a user's `Selector` choose each round's clients, and logs what it chooses by."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fedweave.core.plugins import build_plugin, import_plugin
from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import Settings
from fedweave.errors import RunError, UsageError
from fedweave.federation.state import Cohort, RunState
from fedweave.server_app.uploads import is_masked
from fedweave.store.run_folder import RoundRecord
from fedweave.strategies.base.selector import Candidate, Selector
from fedweave.strategies.base.server import ServerHalf

# In a round's record, with an item for each client.
CHOSEN, LOSSES = "client_chosen", "client_train_loss"


class ClientSelection:
    """Is built with the records of the rounds so far, which are all that it remembers."""

    def __init__(self, settings: Settings, run: RunState, records: Iterable[RoundRecord]) -> None:
        self._selector, self._run, self._name = _build(settings), run, settings.selector.name
        self._rounds: dict[int, list[int]] = defaultdict(list)
        self._losses: dict[int, dict[int, float]] = defaultdict(dict)
        for record in records:
            self._remember(record["round"], record)

    def select(self, server_round: int) -> Cohort:
        run, drawn = self._run, self._run.draw(server_round)
        away = run.registry.offline | run.absent(server_round)
        there = [each for each in run.candidates() if each not in away] or run.candidates()
        candidates = [self._candidate(client) for client in there]
        random = random_stream(run.strategy.seed, "selector", server_round)
        count = min(len(drawn.clients), len(there))
        chosen = list(self._selector.select(candidates, count, server_round, random) or ())
        clients = {each.client for each in chosen if isinstance(each, Candidate)} & set(there)
        if not chosen or len(clients) != len(chosen):
            raise RunError(
                f"Round {server_round}: selector.name={self._name} should return at least one of "
                "the candidates that it is given, and none twice."
            )
        return replace(drawn, clients=sorted(clients))

    def record(self, cohort: Cohort, losses: Mapping[int, float]) -> RoundRecord:
        """Note how a round went, and return that for its record."""
        clients, chosen = range(self._run.strategy.clients), set(cohort.clients)
        record: RoundRecord = {CHOSEN: [int(client in chosen) for client in clients]}
        record[LOSSES] = [losses.get(client) for client in clients]
        self._remember(cohort.server_round, record)
        return record

    def _candidate(self, client: int) -> Candidate:
        examples = self._run.registry.clients[client].train
        return Candidate(client, examples, tuple(self._rounds[client]), dict(self._losses[client]))

    def _remember(self, server_round: int, record: RoundRecord) -> None:
        for client, (is_chosen, loss) in enumerate(
            zip(record[CHOSEN], record[LOSSES], strict=True)
        ):
            if is_chosen:
                self._rounds[client].append(server_round)
            if loss is not None:
                self._losses[client][server_round] = loss


def check_selector(settings: Settings, strategy: ServerHalf) -> None:
    if not settings.selector.name:
        return
    _build(settings)
    subject, privacy = f"strategy={settings.strategy.name}", settings.privacy
    chooses = type(strategy).wanted is not ServerHalf.wanted
    for applies, reason in (
        (privacy.is_on, f"the account of {privacy.key} rests on a random draw of the clients"),
        (settings.pacing.key, f"under {settings.pacing.key}, speed decides who is in a round"),
        (chooses or not strategy.is_federated, f"{subject} chooses its clients itself"),
        (
            is_masked(settings, strategy),
            "masks hide each client's loss, and chosen cohorts could single out its update. Set "
            "secure=false, which shows the server both",
        ),
    ):
        if applies:
            raise UsageError(f"selector.name cannot be used: {reason}.")


def _build(settings: Settings) -> Selector:
    chosen = settings.selector
    found = import_plugin("selector.name", str(chosen.name), Selector)  # type: ignore[type-abstract]
    return build_plugin(found, "selector.args", chosen.args)
