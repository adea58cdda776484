"""Makes the requests of each step of a masked sum, and reads their replies."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message

from fedweave.core.tensors import same_parts
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.mask_messages import (
    WORDS,
    MaskOrder,
    StepReply,
    attach_ask,
    context_of,
    digest_of,
    read_packed,
    read_words,
    tensors_in,
)
from fedweave.federation.masking import Ask, AskUpload, Conflict, MaskedSum, Roster, Setup
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.quantizer import RING_BITS
from fedweave.federation.requests import MaskStep, read_client_request
from fedweave.federation.ring import Arrays, Ring
from fedweave.federation.state import RunState
from fedweave.federation.summation import Summation, Total


class Attempt:
    """Holds the server's side of one attempt at a sum, and why each client left it."""

    def __init__(self, setup: Setup, roster: Roster, is_bound: bool) -> None:
        self.sum, self.roster = MaskedSum(setup, roster), roster
        self.is_bound = is_bound  # to the survivors that were confirmed before a resume
        self.failures: dict[int, str] = {}

    @property
    def present(self) -> set[int]:
        return set(self.sum.setup.cohort) - self.failures.keys()


class Step:
    """Asks for keys, shares, confirmations or releases."""

    reply_bytes = 0

    def __init__(
        self,
        run: RunState,
        attempt: Attempt,
        exchange: SummingExchange[Any],
        asks: Mapping[int, Ask],
    ) -> None:
        self.exchange = exchange
        self._run, self._attempt, self._asks = run, attempt, asks
        self._asked: dict[int, int] = {}  # the client at each node

    def requests(self) -> Iterator[Message]:
        run, failures, server_round = self._run, self._attempt.failures, self.exchange.server_round
        for client, ask in self._asks.items():
            if client in run.registry.offline:
                failures[client] = protocol.OFFLINE
                continue
            node, failures[client] = run.registry.clients[client].node, protocol.TOO_LATE
            self._asked[node] = client
            content = MaskStep(run=run.options, server_round=server_round).to_content()
            request = Message(content, node, MaskStep.kind, group_id=str(server_round))
            attach_ask(ask, request)
            yield request

    def take(self, reply: Message) -> None:
        if (client := self._asked.pop(reply.metadata.src_node_id, None)) is None:
            return
        try:
            answer = StepReply.read(protocol.check_answered(reply)).answer
            self._attempt.sum.take(client, answer)
            if isinstance(answer, Conflict):
                raise BadReplyError("it is bound to an earlier attempt at this masked sum")
            del self._attempt.failures[client]
        except BadReplyError as error:
            self._attempt.failures[client] = str(error)


class MaskedUploads:
    """Sends an exchange's requests with the order to mask, and adds each reply as it comes."""

    def __init__(
        self,
        run: RunState,
        attempt: Attempt,
        exchange: SummingExchange[Any],
        recipe: str,
        ring: Ring | None,
    ) -> None:
        self.exchange, self.attempt = exchange, attempt
        self._run, self._recipe, self._ring = run, recipe, ring
        self._quantizer, self._schema = exchange.quantizer(), exchange.schema()
        self._exact = ring.rest_of(self._schema) if ring else self._schema
        self._size = self._quantizer.size(self._exact)
        packed = ring.packed_bytes(self._schema) if ring else 0
        self.reply_bytes = self._size * RING_BITS // 8 + packed
        self._asked: dict[int, int] = {}  # the client at each node
        self._records: dict[str, ArrayRecord] = {}  # of the first request
        self._digest = b""  # of those
        self._asks: dict[int, AskUpload] = {}

    def requests(self) -> Iterator[Message]:
        registry, failures = self._run.registry, self.attempt.failures
        client_at = {info.node: client for client, info in registry.joined.items()}
        contributors, dealers = set(self.exchange.contributors), self.attempt.present
        failures |= dict.fromkeys(dealers, protocol.OFFLINE)  # unless it is asked
        for request in self.exchange.requests():
            node = request.metadata.dst_node_id
            if (client := client_at.get(node)) is None:
                continue
            if client in dealers:
                ask = self._ask(client, request)
                MaskOrder(ask=ask, quantizer=self._quantizer, ring=self._ring).attach(request)
                self._asked[node], failures[client] = client, protocol.TOO_LATE
                yield request
            elif client not in contributors:  # a simulated newcomer, which is scored apart
                yield request

    def take(self, reply: Message) -> None:
        if (client := self._asked.pop(reply.metadata.src_node_id, None)) is None:
            self.exchange.take(reply)
            return
        try:
            answer = StepReply.read(protocol.check_answered(reply)).answer
            arrays = read_packed(reply, self._ring, self._schema) if self._ring else {}
            arrays[WORDS] = read_words(reply, self._size)
            if not self.exchange.take(reply):
                raise BadReplyError(self.exchange.refused[client])
            self.attempt.sum.add(client, answer, arrays)
            del self.attempt.failures[client]
        except BadReplyError as error:
            self.attempt.failures[client] = str(error)

    def exact_total(self, total: Arrays) -> Total:
        """Read the tensors that are not compressed from the survivors' unmasked sum."""
        summation = Summation(self._quantizer, self._exact)
        summation.add_integers(self.attempt.sum.survivors, total[WORDS])
        return summation.finish()

    def _ask(self, client: int, request: Message) -> AskUpload:
        """Open the step at the first request, and see that each later one has the same tensors."""
        records = tensors_in(request)
        if not self._asks:
            self._records, self._digest = records, digest_of(records)
            read = read_client_request(request)  # as a client reads it
            context = context_of(read, self._digest, self._quantizer, self._ring, self._recipe)
            like = self._ring.like(self._schema) if self._ring else {}
            like[WORDS] = np.broadcast_to(np.int64(0), self._size)
            self._asks = self.attempt.sum.ask_uploads(context, like)
        elif not same_parts(records, self._records) and digest_of(records) != self._digest:
            raise RunError(
                f"{type(self._run.strategy).__name__} sends client {client} other tensors than "
                "the rest, and the clients of a masked sum refuse that. Use secure=false."
            )
        return self._asks[client]


Leg = Step | MaskedUploads
"""One trip of a masked sum, to its clients and back."""
