"""Chooses a ring's bits and steps from the size that a sum of changes is expected to have.

A group's *size* is the largest value of its rotated mean change.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fedweave.core.settings.run import Recipe
from fedweave.federation.ring import COARSEST_STEP, FINEST_STEP, MOST_BITS

Sizes = dict[str, float]  # by group

BITS_FOR_ONE = 5.8  # with half a bit for each doubling of the cohort, 20 clients get 8
HEADROOM = 6  # the factor by which a size may grow from one round to the next
MEMORY = 0.5  # the factor by which an expected size may shrink in one round
STEEP = 0.03  # the root mean square of a large gradient


def farthest_move(recipe: Recipe, examples: int) -> float:
    """Guess the most that a round on so many examples changes a typical weight by."""
    batches = math.ceil(examples / recipe.batch_size)
    steps = recipe.steps or max(recipe.epochs * batches, recipe.min_steps or 1)
    pace = STEEP * min(steps, 1 / (1 - recipe.momentum)) if recipe.optimizer == "sgd" else 1
    return recipe.lr * steps * pace


class Spare(NamedTuple):
    """Counts the bits that a ring has beyond the usual."""

    finer: int = 0  # each halves the step
    wider: int = 0  # each doubles the headroom


@dataclass(frozen=True)
class Scale:
    """Sizes the rings of one cohort."""

    clients: int
    coarseness: float

    @property
    def noise(self) -> float:
        """Bound what the clients' rounding adds to a sum, in steps. It is six deviations."""
        return min(self.clients, 3 * math.sqrt(self.clients))

    @property
    def bits(self) -> int:
        wanted = round(BITS_FOR_ONE + math.log2(math.sqrt(self.clients) / self.coarseness))
        return max(wanted, math.ceil(math.log2(4 * self.noise)))  # half is left for the sum

    def step(self, size: float) -> float:
        return max(HEADROOM * size / (2 ** (self.bits - 1) - self.noise), FINEST_STEP)

    def ring(self, size: float, *spares: Spare) -> tuple[int, float]:
        """Return the bits and the step for a group of this size."""
        finer, wider = map(sum, zip(*spares, strict=True))
        step = min(max(self.step(size) / 2**finer, FINEST_STEP), COARSEST_STEP)
        return min(self.bits + finer + wider, MOST_BITS), step


@dataclass
class SizeRecord:
    """Remembers the sizes of a run's sums. A round may be opened before the last is committed."""

    by_round: dict[int, Sizes] = field(default_factory=dict)

    def after(self, server_round: int) -> Sizes:
        """Return the sizes to expect once this round is over."""
        latest = max((each for each in self.by_round if each <= server_round), default=0)
        return self.by_round.get(latest, {})

    def note(self, server_round: int, sizes: Sizes) -> None:
        before = self.after(server_round - 1)
        # A tensor that has stood still says nothing of how far it will move.
        now = {key: max(size, MEMORY * before.get(key, 0)) for key, size in sizes.items() if size}
        self.by_round = {server_round - 1: before, server_round: self.after(server_round) | now}
