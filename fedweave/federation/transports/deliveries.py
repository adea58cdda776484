"""Sends batches of requests to devices without waiting, and hands each reply to its taker."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from flwr.app import Message

from fedweave.federation import protocol
from fedweave.federation.refusals import refusal
from fedweave.federation.state import RunState
from fedweave.federation.traffic import wire_bytes
from fedweave.federation.transports.nodes import Call, Node, Nodes


class Order(NamedTuple):
    take: Callable[[Message], object]  # is called once, with the reply or a refusal
    request: Message


class Deliveries:
    def __init__(
        self, nodes: Nodes, run: RunState, make_batch: Callable[[Node, list[Message]], Message]
    ) -> None:
        self._nodes, self._run, self._make_batch = nodes, run, make_batch
        self._open: dict[Call, list[Order]] = {}
        self._repeats: set[Call] = set()  # those of the open calls that hold whole models
        self._unreachable: list[Order] = []

    def send(self, orders: Sequence[Order], ready: Mapping[int, Node]) -> list[Call]:
        """Send each device that is `ready` all its requests as one message."""
        by_node: dict[Node, list[Order]] = {}
        for order in orders:
            if node := ready.get(order.request.metadata.dst_node_id):
                by_node.setdefault(node, []).append(order)
            else:  # it has gone since it was chosen
                self._unreachable.append(order)
        batches = [
            self._make_batch(node, [order.request for order in its])
            for node, its in by_node.items()
        ]
        calls = self._nodes.send(list(by_node), batches)
        self._open.update(zip(calls, by_node.values(), strict=True))
        return calls

    def hand_over(self) -> bool:
        """Pass on the replies that have come, and tell whether that was all of them."""
        while self._unreachable:
            take, request = self._unreachable.pop(0)
            take(refusal(request, protocol.OFFLINE))
        for call in [each for each in self._open if each.reply]:
            orders, is_repeat = self._open.pop(call), call in self._repeats
            self._repeats.discard(call)
            replies = call.unpack([order.request for order in orders])
            if self._run.downlink and not is_repeat and any(map(_lacks_model, replies)):
                self._repeat_whole(call, orders)
                continue
            self._postpone_bytes(call, orders, replies)
            for order, reply in zip(orders, replies, strict=True):
                order.take(reply)
        return not self._open

    def recall(self) -> None:
        self._nodes.withdraw(self._open)
        self._open, self._repeats, self._unreachable = {}, set(), []

    def _repeat_whole(self, refused: Call, orders: Sequence[Order]) -> None:
        """Send whole models to a device that lacks the one which it was sent a change of."""
        assert self._run.downlink
        whole = [Order(take, self._run.downlink.made_whole(request)) for take, request in orders]
        (call,) = self.send(whole, {refused.node.id: refused.node})
        call.due = refused.due
        self._repeats.add(call)

    def _postpone_bytes(
        self, call: Call, orders: Sequence[Order], replies: Sequence[Message]
    ) -> None:
        """Count each request of a batch in its own round, though it travelled with an earlier."""
        rounds = [int(order.request.metadata.group_id or 0) for order in orders]
        down, up = call.down, call.up  # which bound the parts, since these may share a model
        for server_round, order, reply in zip(rounds, orders, replies, strict=True):
            if server_round > min(rounds):
                moved = min(down, wire_bytes(order.request)), min(up, wire_bytes(reply))
                self._run.traffic.postpone(server_round, down=moved[0], up=moved[1])
                down, up = down - moved[0], up - moved[1]


def _lacks_model(reply: Message) -> bool:
    return reply.has_error() and protocol.LOST_MODEL in (reply.error.reason or "")
