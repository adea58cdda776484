"""Counts the bytes of a run's messages, for `wire_up` and `wire_down`."""

from collections import Counter
from collections.abc import Collection

from flwr.app import ArrayRecord, Message

from fedweave.core.settings.run import Settings

ENVELOPE_BYTES = 500  # of a message's metadata and framing
NUMBER_BYTES = 8


def wire_bytes(message: Message, without: Collection[str] = ()) -> int:
    """Count all of a message: its envelope, and the names and values in its records."""
    if message.has_error():
        return ENVELOPE_BYTES + len(message.error.reason or "")
    size = ENVELOPE_BYTES
    for key, record in message.content.items():
        if key in without:
            continue
        size += len(key) + sum(map(len, record))
        if isinstance(record, ArrayRecord):
            size += sum(len(array.data) for array in record.values())
        else:
            size += sum(map(value_bytes, record.values()))
    return size


def value_bytes(value: object) -> int:
    """Count a value of a ConfigRecord or a MetricRecord."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, list):
        return NUMBER_BYTES
    is_text = value and isinstance(value[0], str | bytes)
    return sum(map(len, value)) if is_text else NUMBER_BYTES * len(value)


def sends_starting_weights(settings: Settings) -> bool:
    """Tell whether a device is sent the starting weights, since it cannot draw them itself."""
    model = settings.model
    return bool(model.pretrained or model.is_backbone or model.tune != "all" or settings.init)


class Traffic:
    """Holds the bytes that have travelled, until a round's record takes them."""

    def __init__(self) -> None:
        # By the first round that may take them.
        self._up: Counter[int] = Counter()
        self._down: Counter[int] = Counter()

    def add(self, *, up: int = 0, down: int = 0) -> None:
        self._up[0] += up
        self._down[0] += down

    def postpone(self, server_round: int, *, up: int = 0, down: int = 0) -> None:
        """Keep some of what was added for a later round, whose request travelled early."""
        self.add(up=-up, down=-down)
        self._up[server_round] += up
        self._down[server_round] += down

    def take(self, server_round: int) -> dict[str, int]:
        """Return the bytes that are due by this round, and forget them."""
        return {
            key: sum(counts.pop(each) for each in list(counts) if each <= server_round)
            for key, counts in (("wire_up", self._up), ("wire_down", self._down))
        }

    def untaken(self) -> dict[str, int]:
        return {"wire_up": self._up.total(), "wire_down": self._down.total()}
