"""Keeps track of which node is which client, as each has said in the handshake.

Node ids change between runs, and client ids do not.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.core.tensors import Bundle
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.replies import Introduction, read_client
from fedweave.federation.score_sheet import ScoreSheet
from fedweave.federation.summation import Contribution, Summation, Total, quantizer_for
from fedweave.training.tasks import Sums

NODE_PATIENCE_SECONDS = 120
NO_NODE = -1
NOT_JOINED = "it is online, but could not join: "


@dataclass(frozen=True)
class ClientInfo:
    """Holds what a client told in the handshake."""

    node: int
    train: int
    validation: int
    test: int
    statistics: Bundle
    device: str = "cpu"
    hardware: str = "CPU"  # in words, with the kernels that it trains with
    name: str = ""  # that a device gives itself
    baseline: Sums | None = None  # of the trivial baseline on its test examples, if it told
    shares_scores: bool = True
    is_revoked: bool = False  # before it joined, so the run does not expect it


class DuplicateClientError(RunError):
    def __init__(self, client: int, node: int, other: int) -> None:
        super().__init__(
            f"Nodes {node} and {other} both claim to be client {client}. "
            "Give each its own partition-id."
        )


class ClientRegistry:
    def __init__(self, clients: int, statistics_schema: Bundle, sheet: ScoreSheet) -> None:
        self._statistics_schema, self._sheet = statistics_schema, sheet
        self._client_at: dict[int, int] = {}  # by node
        # By client id. A client that has not joined has no node and no examples.
        self.clients = [ClientInfo(NO_NODE, 0, 0, 0, statistics_schema)] * clients
        self.offline: set[int] = set()
        self.turned_away: dict[int, str] = {}  # why, for those that are connected all the same
        self.is_masked = False  # if so, the statistics come later, as a sum
        self.on_failure: Callable[[int, str], None] = lambda client, reason: None

    @property
    def joined(self) -> dict[int, ClientInfo]:
        return {client: info for client, info in enumerate(self.clients) if info.node != NO_NODE}

    @property
    def expected(self) -> list[int]:
        """List the clients that have joined or still may."""
        return [client for client, info in enumerate(self.clients) if not info.is_revoked]

    def note_revoked(self, revoked: Collection[int]) -> None:
        for client, info in enumerate(self.clients):
            if info.node == NO_NODE:
                self.clients[client] = replace(info, is_revoked=client in revoked)

    def label(self, client: int) -> str:
        return client_label(client, self.clients[client].name)

    def note_turned_away(self, client: int, name: str, reason: str) -> None:
        """Note a device that is connected and takes no part, what it is called, and why."""
        if client < len(self.clients):
            self.turned_away[client] = reason
            if name and not self.clients[client].name:
                self.clients[client] = replace(self.clients[client], name=name)

    def explain(self, client: int, reason: str) -> str:
        """Give the true reason for a client that a round took for offline."""
        if reason == protocol.OFFLINE and client in self.turned_away:
            return NOT_JOINED + self.turned_away[client]
        return reason

    def register(self, reply: Message, grid: Grid, name: str = "") -> None:
        """Take in a node's reply to the handshake. A spare node is left out."""
        if (client := read_client(protocol.check_answered(reply))) >= len(self.clients):
            return
        schema = {} if self.is_masked else self._statistics_schema
        told = Introduction.read(reply, schema, self._sheet)
        statistics, node = told.statistics or self._statistics_schema, reply.metadata.src_node_id
        sizes, holder = (told.train, told.validation, told.test), self.clients[client].node
        info = ClientInfo(node, *sizes, statistics, told.device, told.hardware, name)
        info = replace(info, baseline=told.baseline, shares_scores=told.shares_scores)
        if (before := self._client_at.get(info.node, client)) != client:
            raise BadReplyError(f"it joined as client {before}, and now says {client}")
        if holder not in (NO_NODE, info.node) and holder in grid.get_node_ids():
            raise DuplicateClientError(client, holder, info.node)
        self._client_at.pop(holder, None)
        self.clients[client], self._client_at[info.node] = info, client

    def register_all(self, grid: Grid, handshake: Callable[[int], Message]) -> None:
        """Wait for a node for every client, and send each the handshake that is made for it."""
        nodes = wait_for_nodes(grid, len(self.clients))
        for reply in grid.send_and_receive([handshake(node) for node in nodes]):
            try:
                self.register(reply, grid)
            except BadReplyError as error:
                raise RunError(f"A node could not join: {error}") from error
        if absent := set(range(len(self.clients))) - self.joined.keys():
            raise RunError(
                f"No node is client {min(absent)}. Number them from 0 to {len(self.clients) - 1}."
            )

    def summation(self) -> Summation:
        """Start the sum of the clients' `Introduction.contribution`."""
        return _statistics_summation(self.clients, self._statistics_schema)


def sum_statistics(members: Sequence[ClientInfo], schema: Bundle) -> Total:
    """Sum the statistics that were told in the clear, to the bits that masked ones would give."""
    summation = _statistics_summation(members, schema)
    for client, info in enumerate(members):
        summation.add(client, Contribution(info.statistics, info.train))
    return summation.finish()


def _statistics_summation(members: Sequence[ClientInfo], schema: Bundle) -> Summation:
    weights = [info.train for info in members]
    return Summation(quantizer_for(weights), schema)


def client_label(client: int, name: str) -> str:
    return f"{client} ({name})" if name else str(client)


def wait_for_nodes(grid: Grid, least: int) -> list[int]:
    give_up = time.monotonic() + NODE_PATIENCE_SECONDS
    while len(nodes := list(grid.get_node_ids())) < least:
        if time.monotonic() > give_up:
            raise RunError(
                f"Only {len(nodes)} of {least} nodes joined within {NODE_PATIENCE_SECONDS} s."
            )
        time.sleep(0.05)
    return nodes


def needed_for(quorum: float, clients: int) -> int:
    """Count the clients that make a quorum, which is at least one."""
    # The rounding keeps float error from asking for one more.
    return max(1, math.ceil(round(quorum * clients, 9)))
