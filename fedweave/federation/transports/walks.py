"""Runs the steps of a masked sum one trip at a time, so that several sums can share a trip."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

from fedweave.errors import RunError
from fedweave.federation.exchanges.masked import Leg


@dataclass(frozen=True)
class Wait:
    """Pauses a sum until these clients are back, or for a while."""

    clients: list[int]
    why: str


Result = TypeVar("Result")
Steps = Generator[Leg | Wait, None, Result]


class Walk(Generic[Result]):
    """Runs steps one trip at a time. An error waits until their result is asked for."""

    def __init__(self, steps: Steps[Result]) -> None:
        self._steps = steps
        self.is_begun = self.is_over = False
        self.next: Leg | Wait | None = None
        self.result: Result | None = None
        self.error: RunError | None = None

    def advance(self) -> None:
        self.is_begun = True
        try:
            self.next = next(self._steps)
        except StopIteration as end:
            self.next, self.is_over, self.result = None, True, end.value
        except RunError as error:
            self.next, self.is_over, self.error = None, True, error
