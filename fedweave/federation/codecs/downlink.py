"""Sends each client its models as changes to those that it holds.

A request has each part's plain tensors as usual. `protocol.VERSIONS` has the digest of each part's
rounded weights. `protocol.CODED` has the digest of their base and then the change from it, unless
the client holds these very weights.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from flwr.app import ArrayRecord, Message
from torch import Tensor

from fedweave.core.tensors import Tensors, count_bytes, omit
from fedweave.federation import protocol
from fedweave.federation.codecs.base import Shapes, count_weights, shapes_of, weights_in
from fedweave.federation.codecs.grids import NOTHING, Rounded
from fedweave.federation.codecs.receiving import DIGEST_BYTES, digest_in
from fedweave.federation.codecs.shelf import Shelf
from fedweave.federation.strategy import Strategy

LEAST_ROOM = 2**30  # weights on the server's disk, of about a byte each, for each purpose
CACHED_CHANGES = 16
RECORDS = ("trained", "training", "scored")  # of who holds what, in a checkpoint


class Holding(NamedTuple):
    """Names the models that went to a client in one request."""

    server_round: int = 0
    digests: dict[str, str] = {}  # noqa: RUF012 (by part, and never changed)


Holdings = dict[int, Holding]


class Part(NamedTuple):
    """Holds a part that is ready to be sent."""

    plain: ArrayRecord
    rounded: Rounded | None = None


class Delivery(NamedTuple):
    records: dict[str, ArrayRecord]
    held: tuple[str, ...] = ()  # the digests of the models that the client is to keep
    spared: int = 0  # bytes that training would have needed, had scoring not brought its models


class Downlink:
    """Remembers which models each client holds.

    Training builds only on earlier training, and a checkpoint holds that record. So neither
    scoring nor a resume changes its bytes, by which a simulated client is timed.
    """

    def __init__(self, strategy: Strategy, coarseness: float, shelf: Shelf) -> None:
        self._strategy, self._coarseness, self._shelf = strategy, coarseness, shelf
        self._trained: Holdings = {}  # by the last upload that counted
        self._training: Holdings = {}  # whose upload is awaited
        self._scored: Holdings = {}
        self._scored_before: Holdings = {}  # in case the latest does not arrive
        self._committed: list[Holdings] = []  # what a resume would go back to
        self._durable: set[str] = set()
        self._change = lru_cache(CACHED_CHANGES)(self._code_change)

    def as_received(self, part: str, tensors: Tensors) -> Tensors:
        return tensors | self._round(part, tensors).weights

    def prepare(self, part: str, tensors: Tensors) -> Part:
        if not (rounded := self._round(part, tensors)).integers:
            return Part(protocol.to_record(tensors))
        self._shelf.add(rounded)
        return Part(protocol.to_record(omit(tensors, rounded.integers)), rounded)

    def deliver(
        self, client: int, server_round: int, parts: dict[str, Part], is_training: bool
    ) -> Delivery:
        trained, scored = (each.get(client, Holding()) for each in (self._trained, self._scored))
        newest_first = sorted([scored, trained], key=lambda each: -each.server_round)
        held, digests, changes, spared = _digests([trained, scored]), {}, {}, 0
        for part, (_, rounded) in parts.items():
            if not rounded:
                continue
            digests[part] = digest = self._shelf.remember(rounded).digest
            if digest not in held:
                base = _base_for(part, [trained] if is_training else newest_first)
                changes[part] = self._change(base, digest)
            elif is_training and digest not in trained.digests.values():
                spared += len(self._change(_base_for(part, [trained]), digest))
        if digests and self._shelf.is_lasting:
            if not is_training:
                self._scored_before[client] = scored
            latest = self._training if is_training else self._scored
            latest[client] = Holding(server_round, digests)
        records = {part: each.plain for part, each in parts.items()}
        if digests:
            versions = {part: _tensor(bytes.fromhex(digest)) for part, digest in digests.items()}
            records[protocol.VERSIONS] = protocol.to_record(versions)
            records[protocol.CODED] = protocol.to_record(changes)
        others = self._training, self._scored_before, *self._committed
        held |= _digests(each.get(client, Holding()) for each in others)
        return Delivery(records, tuple(sorted(held)), spared)

    def made_whole(self, request: Message) -> Message:
        """Rewrite a request for a client that holds nothing."""
        if versions := request.content.array_records.get(protocol.VERSIONS):
            digests = {
                part: digest_in(each) for part, each in protocol.from_record(versions).items()
            }
            whole = {part: self._change(NOTHING.digest, each) for part, each in digests.items()}
            request.content[protocol.CODED] = protocol.to_record(whole)
        return request

    def note_failure(self, client: int, reason: str, is_training: bool) -> None:
        if is_training:
            self._training.pop(client, None)
        elif client in self._scored_before:
            self._scored[client] = self._scored_before.pop(client)
        if reason == protocol.LOST_MODEL:
            self._trained.pop(client, None)
            self._scored.pop(client, None)

    def note_trained(self, clients: Iterable[int]) -> None:
        """Note whose uploads count, and forget the oldest models if they take too much room."""
        self._trained |= {c: self._training.pop(c) for c in clients if c in self._training}
        room = max(LEAST_ROOM, count_bytes(self._strategy.state) // 4)
        most = max(1, room // max(1, count_weights(self._shapes)))
        self._trained, self._scored = _newest(self._trained, most), _newest(self._scored, most)
        self._scored_before = {}
        known = self._trained, self._training, self._scored
        self._shelf.keep_only(self._durable.union(*(_digests(each.values()) for each in known)))

    def commit(self) -> dict[str, Any]:
        """Return what a checkpoint must hold, once the files that it names are safe."""
        self._committed = [dict(each) for each in (self._trained, self._training, self._scored)]
        named = _digests(holding for each in self._committed for holding in each.values())
        self._shelf.make_durable(named - self._durable)
        self._durable = named
        return {key: list(each.items()) for key, each in zip(RECORDS, self._committed, strict=True)}

    def restore(self, stored: dict[str, Any]) -> None:
        self._trained, self._training, self._scored = (
            {client: Holding(*each) for client, each in stored[key]} for key in RECORDS
        )
        self.commit()

    @cached_property
    def _shapes(self) -> Shapes:
        return shapes_of(self._strategy.initial, self._strategy.layout.parameters)

    def _round(self, part: str, tensors: Tensors) -> Rounded:
        own_name = part.removeprefix(protocol.FOR_UNTRAINED)
        if ("model" if part == protocol.GLOBAL_PART else own_name) in self._strategy.exact_parts:
            return NOTHING
        weights = weights_in(tensors, self._shapes)
        return Rounded.of(weights, self._strategy.initial, self._coarseness)

    def _code_change(self, base: str, digest: str) -> Tensor:
        """Code a model as a change to `base`, or whole if that is shorter or the base is gone."""
        model, start = self._shelf.get(digest), self._shelf.get(base) or NOTHING
        assert model
        change = model.change_from(start, self._shapes)
        # No whole model is as short as two bits a weight.
        if start is not NOTHING and 4 * len(change) > count_weights(self._shapes):
            whole = self._change(NOTHING.digest, digest)
            if len(whole) <= DIGEST_BYTES + len(change):
                return whole
        return _tensor(bytes.fromhex(start.digest) + change)


def _base_for(part: str, holdings: list[Holding]) -> str:
    found = (each.digests.get(name) for name in (part, "model") for each in holdings)
    return next(filter(None, found), NOTHING.digest)


def _newest(holdings: Holdings, most: int) -> Holdings:
    """Keep the latest holdings that name at most so many models between them."""
    kept: Holdings = {}
    named: set[str] = set()
    for client in sorted(holdings, key=lambda each: (-holdings[each].server_round, each)):
        new = set(holdings[client].digests.values()) - named
        if not named or len(named) + len(new) <= most or not new:
            kept[client] = holdings[client]
            named |= new
    return kept


def _digests(holdings: Iterable[Holding]) -> set[str]:
    return {digest for each in holdings for digest in each.digests.values()}


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
