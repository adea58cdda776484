"""Fetches the devices' replies without ever waiting for one, and withdraws requests.

A SuperNode announces a reply and then uploads its parts. Flower's own `pull_messages` waits for
all of them, so one slow upload would hold up the others and outlast any deadline.
"""

from collections.abc import Collection, Iterator

from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.core.flower_internals import MessageStore

Arrival = tuple[str, Message | None]
"""The id of a request, and its reply. None stands for a reply that will never be whole."""


class Mailbox:
    """Serves a grid whose replies come whole, as in one process."""

    overhead_up = overhead_down = 0  # the bytes of the calls that carry a request and its reply

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def pull(self, requests: Collection[str]) -> Iterator[Arrival]:
        for reply in self._grid.pull_messages(list(requests)) if requests else ():
            yield reply.metadata.reply_to_message_id, reply

    def withdraw(self, request: str) -> None:
        """Stop the transfers of a request and of its reply, as far as the grid allows."""


class SuperLinkMailbox(Mailbox):
    overhead_up, overhead_down = 10_000, 2_500  # as measured: a dozen signed calls over TLS

    def __init__(self, store: MessageStore) -> None:
        self._store = store
        self._arriving: dict[str, list[str]] = {}  # the ids of each reply's parts, its own last
        self._unwanted: set[str] = set()  # requests whose reply may yet be announced

    def pull(self, requests: Collection[str]) -> Iterator[Arrival]:
        if silent := {*requests, *self._unwanted} - self._arriving.keys():
            self._arriving |= self._store.announced(silent)
        for request, parts in list(self._arriving.items()):
            if request in self._unwanted:
                self.withdraw(request)
                continue
            try:
                if (reply := self._store.take(parts)) is None:
                    continue
            except LookupError:
                reply = None
            del self._arriving[request]
            yield request, reply

    def withdraw(self, request: str) -> None:
        self._store.delete(request)
        if parts := self._arriving.pop(request, None):
            self._store.delete(parts[-1])
            self._unwanted.discard(request)
        else:
            self._unwanted.add(request)


def mailbox_of(grid: Grid) -> Mailbox:
    store = MessageStore.behind(grid)
    return SuperLinkMailbox(store) if store else Mailbox(grid)
