"""Holds what a run remembers beside its strategy's tensors, and draws each round's clients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from flwr.app import ConfigRecordValues, Message
from numpy.random import Generator

from fedweave.core.seeding import random_stream
from fedweave.core.settings.values import Participation
from fedweave.core.tensors import Tensors
from fedweave.errors import RunError
from fedweave.federation.clock.clock import Clock
from fedweave.federation.codecs.downlink import Downlink
from fedweave.federation.codecs.shelf import Shelf
from fedweave.federation.privacy import sample_in_secret
from fedweave.federation.registry import ClientRegistry
from fedweave.federation.requests import Handshake, RunOptions, StateVersions
from fedweave.federation.ring_sizes import SizeRecord
from fedweave.federation.score_sheet import ScoreSheet
from fedweave.federation.strategy import Strategy
from fedweave.federation.traffic import Traffic
from fedweave.training.tasks import Classes, Task

# A training loss above this has exploded. It may yet stay finite for many rounds.
LARGEST_LOSS = 1e6


@dataclass(frozen=True)
class Cohort:
    """Names the clients that are selected for a round."""

    server_round: int
    clients: list[int]
    rate: float  # the share of all clients that the draw aimed at
    expected: float  # that share as a number of clients
    step: int = 0  # of the round's exchanges, where a follow-up is 1 or more


class Accountant(Protocol):
    """Holds a private run to its budget. `PrivacyAccountant` documents it."""

    def payers(self, run: "RunState", cohort: Cohort, clients: list[int]) -> list[int] | None: ...
    def spend(self, run: "RunState", cohort: Cohort, clients: Sequence[int]) -> float: ...
    def warn_of_unpaid(self, cohort: Cohort, clients: int) -> None: ...
    def note_failed_draw(self) -> None: ...


class RunState:
    def __init__(
        self,
        strategy: Strategy,
        options: RunOptions,
        scratch: Path | None = None,
        shelf: Shelf | None = None,
        task: Task | None = None,  # by default, classes
    ) -> None:
        self.strategy, self.options = strategy, options
        self.extra_config: Mapping[str, ConfigRecordValues] = {}  # another app's, for its clients
        self.scratch = scratch  # a folder for the uploads that memory has no room for
        self.task = task or Classes(strategy.layout.classes)
        sheet = ScoreSheet.of(self.task, options)
        self.registry = ClientRegistry(strategy.clients, strategy.statistics_form(), sheet)
        self.versions = [0] * strategy.clients  # the round of each client's state; 0 for none
        self.committed_versions = [0] * strategy.clients  # as the last checkpoint has them
        self.inherited_versions = [0] * strategy.clients  # in the run that `init` names
        self.best_versions: list[list[int]] = []  # of each round that may be the selected one
        self.pending_versions: list[list[int]] = []  # of the updates that are in flight
        self.largest_loss = LARGEST_LOSS
        self.change_sizes = SizeRecord()  # which the steps of compressed masked sums follow
        self.accountant: Accountant | None = None
        self.traffic = Traffic()
        downlink = Downlink(strategy, options.coarseness, shelf or Shelf())
        self.downlink = downlink if options.is_compressed else None
        self.clock: Clock | None = None  # of a simulation
        self.newcomers: Collection[int] = ()  # never trained, and scored apart from the others

    def versions_of(self, client: int) -> StateVersions:
        lists = self.versions, self.committed_versions, self.inherited_versions
        current, committed, inherited = (each[client] for each in lists)
        kept = tuple(each[client] for each in (*self.best_versions, *self.pending_versions))
        return StateVersions(current, committed, inherited, kept)

    def untrained(self) -> list[int]:
        """List the clients that have joined without training examples, and are no newcomers."""
        joined = self.registry.joined.items()
        return [each for each, info in joined if not info.train and each not in self.newcomers]

    def is_tested(self, client: int) -> bool:
        return bool(self.registry.clients[client].test)

    def handshake(self, node: int) -> Message:
        content = Handshake(run=self.options).to_content(self.extra_config)
        return Message(content, node, Handshake.kind)

    def begin(self, initial: Tensors) -> None:
        """Set the strategy up for round 1, after the handshake."""
        self.candidates()
        self.strategy.begin(initial, self.registry.clients)

    def select(self, server_round: int) -> Cohort:
        """Draw a round's clients among those that are online."""
        absent = self.absent(server_round)
        cohort = self.with_stand_ins(self.draw(server_round))
        return replace(cohort, clients=[each for each in cohort.clients if each not in absent])

    def absent(self, server_round: int) -> set[int]:
        """Return the candidates that a simulated fleet has away for this round."""
        if not (self.clock and self.strategy.is_federated):
            return set()
        candidates, least = self.candidates(), self.strategy.least_cohort
        return set(candidates) - set(self.clock.present(server_round, candidates, least))

    def with_stand_ins(self, cohort: Cohort) -> Cohort:
        """Replace the cohort's offline clients by others, as far as any are online.

        The cohort keeps its size, of which `quorum` is a share, and its online members, whose
        masks may be prepared.
        """
        late = self.clock.late(cohort.server_round) if self.clock else set()
        offline = self.registry.offline | self.absent(cohort.server_round) | late
        drawn = set(cohort.clients)
        # Under a client-level budget, no client's chance may depend on another client.
        if self.strategy.privacy.per_client or not (absent := sorted(drawn & offline)):
            return cohort
        stream = random_stream(self.strategy.seed, "stand-ins", cohort.server_round)
        order = stream.permutation(self.candidates()).tolist()
        spare = [each for each in order if each not in drawn and each not in offline]
        stand_ins = dict(zip(absent, spare, strict=False))
        return replace(cohort, clients=sorted(stand_ins.get(each, each) for each in drawn))

    def draw(self, server_round: int) -> Cohort:
        """Draw a round's clients as if all were online."""
        participation, seed = self.strategy.participation, self.strategy.seed
        rate = _draw_rate(participation, random_stream(seed, "sampling", server_round))
        if not self.strategy.is_federated:
            clients = self.candidates()[:1]
        elif self.strategy.privacy.per_client:
            clients = sample_in_secret(self.candidates(), rate)
        else:
            least = self.strategy.least_cohort
            clients = sample_clients(self.candidates(), participation, seed, server_round, least)
        expected = rate * (self.strategy.clients - len(self.newcomers))
        return Cohort(server_round, clients, rate, expected)

    def candidates(self) -> list[int]:
        """List the clients that a round may draw."""
        with_data = [client for client, info in enumerate(self.registry.clients) if info.train]
        if not with_data:
            raise RunError("No client has any training data.")
        return with_data


def sample_clients(
    candidates: Sequence[int],
    participation: Participation,
    seed: int,
    server_round: int,
    least: int = 1,
) -> list[int]:
    stream = random_stream(seed, "sampling", server_round)
    count = cohort_size(_draw_rate(participation, stream), len(candidates), least)
    return sorted(candidates[at] for at in stream.choice(len(candidates), count, replace=False))


def cohort_size(rate: float, candidates: int, least: int) -> int:
    return min(max(least, round(rate * candidates)), candidates)


def _draw_rate(participation: Participation, stream: Generator) -> float:
    if isinstance(participation, int | float):
        return participation
    return stream.uniform(*participation)
