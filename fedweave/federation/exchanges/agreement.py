"""Asks the devices one question about their training rows, and sums their answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from flwr.app import Message, MetricRecord, RecordDict

from fedweave.core.tensors import Bundle
from fedweave.datasets.encoding.questions import Sums
from fedweave.federation import protocol
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.protocol import BadReplyError, read_count
from fedweave.federation.registry import needed_for
from fedweave.federation.requests import Agree
from fedweave.federation.state import RunState
from fedweave.federation.summation import Contribution, Quantizer, Total, quantizer_for
from fedweave.training.mechanisms import secret_normal

PART = "encoding"


def with_noise(sums: Sums, deviation: float) -> Sums:
    return {
        name: each + deviation * secret_normal(each.size).numpy().reshape(each.shape)
        for name, each in sums.items()
    }


@dataclass(frozen=True)
class Answered:
    """Answers an `Agree`."""

    examples: int  # which the server knows from the handshake
    sums: Sums

    def to_content(self) -> RecordDict:
        records = {part: protocol.to_record(each) for part, each in self._bundle().items() if each}
        return RecordDict({**records, "metrics": MetricRecord({"train-examples": self.examples})})

    def contribution(self) -> Contribution:
        return Contribution(self._bundle(), self.examples)

    def in_clear(self, share_scores: bool = True) -> Self:
        return replace(self, sums={})

    def _bundle(self) -> Bundle:
        return {PART: {name: torch.from_numpy(each) for name, each in self.sums.items()}}


class Agreement(SummingExchange[tuple[Sums, int]]):
    """Gives the sum of the answers, and the number of devices behind it."""

    consequence = "is not in the agreement on scales and categories"

    def __init__(self, run: RunState, request: Agree, spend: Callable[[], None]) -> None:
        """`spend` is called each time that the devices are asked."""
        self.contributors = run.candidates()
        super().__init__(run, 0, self.contributors)
        self.request, self._spend = request, spend
        self._shapes = request.question.shapes(request.of)

    def schema(self) -> Bundle:
        shapes = self._shapes.items()
        return {PART: {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes}}

    def needed(self) -> int:
        return needed_for(self._strategy.quorum, len(self.contributors))

    def _requests(self) -> Iterator[Message]:
        self._spend()
        for client in self._largest_first():
            node = self._registry.clients[client].node
            self._asked[node] = client
            yield Message(self.request.to_content(), node, Agree.kind)

    def _make_quantizer(self) -> Quantizer:
        weights = [self.size_of(client) for client in self.contributors]
        return quantizer_for(weights, weighting={PART: "none"}, largest_loss=1)

    def _read(self, client: int, reply: Message) -> int:
        if (examples := read_count(reply, "train-examples")) != self.size_of(client):
            raise BadReplyError("its data has changed since it joined")
        if not self.unmask:
            sums = protocol.read_checked_bundle(reply, self.schema())
            self._add(client, Contribution(sums, examples))
        return examples

    def _weight_of(self, told: int) -> int:
        return told

    def _outcome(self, told: dict[int, int], total: Total | None) -> tuple[Sums, int]:
        assert total
        return {name: each.numpy() for name, each in total.sums[PART].items()}, len(told)
