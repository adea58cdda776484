"""Tells devices that a run has ended, and hears whether each puts its new model into service."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict

from fedweave.federation.exchanges.base import Exchange
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.requests import Conclude
from fedweave.store.outcomes import OUTCOMES


@dataclass(frozen=True)
class Concluded:
    """Answers a `Conclude` with one word, and never with a score."""

    outcome: str

    def to_content(self) -> RecordDict:
        return RecordDict({"about": ConfigRecord({"outcome": self.outcome})})


class Conclusion(Exchange[dict[int, str]]):
    consequence = "has not said which model it serves"

    def needed(self) -> int:
        return 0

    def collect(self, replies: Iterable[Message]) -> dict[int, str]:
        return self._accept(replies)

    def _requests(self) -> Iterator[Message]:
        return (self._message(client, {}, Conclude) for client in self._largest_first())

    def _read(self, client: int, reply: Message) -> str:
        outcome = str(reply.content.config_records.get("about", ConfigRecord()).get("outcome"))
        if outcome not in OUTCOMES:
            raise BadReplyError("its reply has no outcome")
        return outcome
