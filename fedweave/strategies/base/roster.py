"""Who takes part: the opening query, and the draw of each round's clients."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.random import Generator

from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.seeding import random_stream
from fedweave.settings.values import Participation
from fedweave.tensors import Bundle

NODE_PATIENCE_SECONDS = 120
MOST_EXAMPLES = 10**9
LONGEST_HARDWARE = 100
NO_NODE = -1  # of a device that has not joined yet


@dataclass(frozen=True)
class Member:
    """A client as it introduced itself. Its id is its place in the roster."""

    node: int
    train: int
    validation: int
    test: int
    statistics: Bundle
    device: str = "cpu"
    hardware: str = "CPU"  # in words, with the kernels that it trains with


def wait_for_nodes(grid: Grid, least: int) -> list[int]:
    give_up = time.monotonic() + NODE_PATIENCE_SECONDS
    while len(nodes := list(grid.get_node_ids())) < least:
        if time.monotonic() > give_up:
            raise RunError(
                f"Only {len(nodes)} of {least} nodes joined within {NODE_PATIENCE_SECONDS} s."
            )
        time.sleep(0.05)
    return nodes


def read_member(reply: Message, clients: int, statistics: Bundle) -> tuple[int, Member | None]:
    """The id that a node claims, and the member that it is unless it is a spare."""
    client = protocol.read_count(protocol.check_answered(reply), "client-id")
    if client >= clients:
        return client, None
    train, validation, test = (
        protocol.read_count(reply, f"{split}-examples", most=MOST_EXAMPLES)
        for split in ("train", "validation", "test")
    )
    about = reply.content.config_records.get("about", ConfigRecord())
    device = str(about.get("device"))
    hardware = protocol.printable(str(about.get("hardware", device.upper())))[:LONGEST_HARDWARE]
    told = protocol.read_checked_bundle(reply, statistics)
    return client, Member(
        reply.metadata.src_node_id, train, validation, test, told, device, hardware
    )


def call_roll(grid: Grid, config: ConfigRecord, clients: int, statistics: Bundle) -> list[Member]:
    """Ask every node who it is. Node ids change between runs; client ids do not."""
    queries = [
        Message(RecordDict({"config": config}), node, protocol.DESCRIBE)
        for node in wait_for_nodes(grid, clients)
    ]
    members: dict[int, Member] = {}
    for reply in grid.send_and_receive(queries):
        try:
            client, member = read_member(reply, clients, statistics)
        except protocol.BadReplyError as error:
            raise RunError(f"A node could not join: {error}") from error
        if member and members.setdefault(client, member) is not member:
            raise RunError(rival_claims(client, members[client].node, member.node))
    if absent := [client for client in range(clients) if client not in members]:
        raise RunError(f"No node is client {absent[0]}. Number them from 0 to {clients - 1}.")
    return [members[client] for client in range(clients)]


def rival_claims(client: int, node: int, other: int) -> str:
    return (
        f"Nodes {node} and {other} both claim to be client {client}. "
        "Give each its own partition-id."
    )


def needed_for(quorum: float, clients: int) -> int:
    """Always at least one. The rounding keeps float error from asking for one more."""
    return max(1, math.ceil(round(quorum * clients, 9)))


def sample_clients(
    candidates: Sequence[int], participation: Participation, seed: int, server_round: int
) -> list[int]:
    stream = random_stream(seed, "sampling", server_round)
    count = max(1, round(_draw_share(participation, stream) * len(candidates)))
    return sorted(candidates[at] for at in stream.choice(len(candidates), count, replace=False))


def share_of_round(participation: Participation, seed: int, server_round: int) -> float:
    return _draw_share(participation, random_stream(seed, "sampling", server_round))


def _draw_share(participation: Participation, stream: Generator) -> float:
    if isinstance(participation, int | float):
        return participation
    return stream.uniform(*participation)
