"""Adds the replies of an exchange to one sum as they come, whether or not they are masked."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import Message

from fedweave.core.tensors import Bundle
from fedweave.errors import RunError
from fedweave.federation.exchanges.base import Exchange, Outcome
from fedweave.federation.registry import ClientInfo
from fedweave.federation.state import RunState
from fedweave.federation.summation import Contribution, Quantizer, Summation, Total

NO_SUM = "too few clients were left for a masked sum"


class SummingExchange(Exchange[Outcome]):
    """Sums what its `contributors` reply, and keeps of each only what may travel in the clear."""

    contributors: Sequence[int]

    def __init__(self, run: RunState, server_round: int, clients: Sequence[int]) -> None:
        super().__init__(run, server_round, clients)
        # Set under masks. Given the accepted contributors, it returns their total.
        self.unmask: Callable[[list[int]], Total] | None = None
        self._summation: Summation | None = None
        self._members: dict[int, list[ClientInfo]] = {}  # by attempt
        self._quantizers: dict[int, Quantizer] = {}  # likewise

    @abstractmethod
    def schema(self) -> Bundle:
        """Return tensors that are shaped like those of a contribution."""

    def quantizer(self) -> Quantizer:
        """Return this attempt's quantizer, which is the same with masks and without."""
        if self.attempt not in self._quantizers:
            self._quantizers[self.attempt] = self._make_quantizer()
        return self._quantizers[self.attempt]

    def size_of(self, client: int) -> int:
        """Count the training examples of a client that this attempt's sum has room for."""
        return self._member(client).train

    def collect(self, replies: Iterable[Message]) -> Outcome:
        accepted, total = self._accept(replies), None
        if summed := sorted(accepted.keys() & set(self.contributors)):
            total = self.unmask(summed) if self.unmask else self._sum().finish()
            if total.weight != sum(self._weight_of(accepted[client]) for client in summed):
                raise RunError(
                    f"Round {self.server_round}: the sum does not count the examples that its "
                    "clients have, so one of them sent a wrong contribution."
                )
        outcome = self._outcome(accepted, total)
        self._forget_replies()
        return outcome

    def give_up(self) -> Outcome:
        """Return the outcome of an exchange whose sum cannot be had. Every client has failed."""
        told = self.failures | self._refused
        reasons = {client: self._registry.explain(client, told[client]) for client in told}
        self.failures = {client: reasons.get(client, NO_SUM) for client in sorted(self._clients)}
        self._forget_replies()
        return self._outcome({}, None)

    @abstractmethod
    def _make_quantizer(self) -> Quantizer: ...

    @abstractmethod
    def _weight_of(self, told: Any) -> int:
        """Return the weight of a client's contribution, from what it told in the clear."""

    @abstractmethod
    def _outcome(self, told: dict[int, Any], total: Total | None) -> Outcome: ...

    def _member(self, client: int) -> ClientInfo:
        """Return a client's sizes as this attempt first saw them, for which the sum has room."""
        if self.attempt not in self._members:
            self._members[self.attempt] = list(self._registry.clients)
        return self._members[self.attempt][client]

    def _add(self, client: int, contribution: Contribution) -> None:
        self._sum().add(client, contribution)

    def _sum(self) -> Summation:
        self._summation = self._summation or Summation(self.quantizer(), self.schema())
        return self._summation

    def _forget_replies(self) -> None:
        super()._forget_replies()
        self._summation = None
