"""Defines `Selector`, the base of a user's own choice of each round's clients."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from numpy.random import Generator


@dataclass(frozen=True)
class Candidate:
    """Holds what the server knows of a client that could train in this round."""

    client: int
    examples: int
    rounds: Sequence[int]  # that it was chosen for, whether or not its update arrived
    losses: Mapping[int, float]  # its mean training loss, by the rounds whose update arrived

    @property
    def last_loss(self) -> float | None:
        return self.losses[max(self.losses)] if self.losses else None


@dataclass(frozen=True, kw_only=True)
class Selector(ABC):
    """Chooses who trains. It keeps no state, so that a resumed run chooses the same."""

    @abstractmethod
    def select(
        self, candidates: Sequence[Candidate], count: int, server_round: int, random: Generator
    ) -> Iterable[Candidate]:
        """Return at least one of the candidates. `count` is what `participation` asks for."""
