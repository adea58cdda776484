"""Counts what a client computes for one message, in a way that no host or kernel changes."""

from dataclasses import dataclass
from typing import NamedTuple

TRAINING_PASSES = 3  # a backward pass has twice the operations of a forward one


class Flops(NamedTuple):
    """Holds the operations for one example, in products and convolutions."""

    body: int
    head: int


@dataclass
class Work:
    """Holds the optimizer's steps, and the forward passes of one example that the rest equals."""

    steps: int = 0
    body: float = 0.0
    head: float = 0.0

    def add_training(self, steps: int, examples: float, runs_body: bool, trains_body: bool) -> None:
        self.steps += steps
        self.body += examples * runs_body * (TRAINING_PASSES if trains_body else 1)
        self.head += examples * TRAINING_PASSES

    def add_scoring(self, examples: int, runs_body: bool) -> None:
        self.body += examples * runs_body
        self.head += examples
