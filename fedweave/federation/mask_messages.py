"""Defines how a masked sum travels: the order to mask a reply, and the replies under masks.

The other steps have a request of their own, `MaskStep`. The masked upload is the reply to
an ordinary request that carries a `MaskOrder`.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import SType
from numpy.typing import NDArray
from pydantic import ValidationError

from fedweave.core.settings.values import Section
from fedweave.core.tensors import Bundle
from fedweave.errors import RefusalError
from fedweave.federation.masking import (
    Answer,
    Ask,
    AskUpload,
    Slot,
    Uploaded,
    encode,
    read_answer,
    read_ask,
)
from fedweave.federation.protocol import CODED, BadReplyError
from fedweave.federation.quantizer import RING_BITS, Quantizer
from fedweave.federation.refusals import printable
from fedweave.federation.replies import Reply
from fedweave.federation.requests import ClientRequest
from fedweave.federation.ring import Arrays, Ring
from fedweave.federation.version import KEY_PREFIX

MASKS, MASKED = f"{KEY_PREFIX}masks", f"{KEY_PREFIX}masked"  # records of a message
WORDS, PACKED = "words", "packed"  # the arrays of a masked upload: exact, and in a small ring
HALVES = RING_BITS // 16  # 16-bit pieces of a word

# The fields of a request that may differ among the clients of one sum.
OWN_FIELDS = {"state", "device", "as_newcomer", "held"}

SIMULATED_RUN = "simulation"  # in place of the name that a run has on devices
HANDSHAKE_SLOT = Slot(purpose="handshake", round=0)


def agreement_slot(step: int) -> Slot:
    return Slot(purpose=f"agree-{step}", round=0)


def training_slot(server_round: int, step: int = 0) -> Slot:
    return Slot(purpose=f"follow-up-{step}" if step else "train", round=server_round)


def scores_slot(server_round: int) -> Slot:
    return Slot(purpose="scores", round=server_round)


def attach_ask(ask: Ask, step: Message) -> None:
    step.content[MASKS] = ConfigRecord({"ask": encode(ask)})


def ask_in(step: Message) -> Ask:
    """Return what a `MaskStep` asks for."""
    return read_ask(str(step.content.config_records.get(MASKS, ConfigRecord()).get("ask")))


class MaskOrder(Section):
    """Tells a client to mask its reply to the request that it comes with."""

    ask: AskUpload
    quantizer: Quantizer
    ring: Ring | None = None  # for the tensors that are compressed

    def attach(self, request: Message) -> None:
        request.content[MASKS] = ConfigRecord({"order": self.model_dump_json()})

    @classmethod
    def of(cls, request: Message) -> Self | None:
        masks = request.content.get(MASKS)
        if not (isinstance(masks, ConfigRecord) and "order" in masks):
            return None
        try:
            return cls.model_validate_json(str(masks["order"]))
        except ValidationError as error:
            raise RefusalError("it cannot read the request for a masked upload") from error


def context_of(
    request: ClientRequest, tensors: bytes, quantizer: Quantizer, ring: Ring | None, recipe: str
) -> bytes:
    """Digest what all clients of a sum must have been sent alike, or their masks do not cancel."""
    shared = request.model_dump_json(exclude=OWN_FIELDS)
    rounding = quantizer.model_dump_json(), ring.model_dump_json() if ring else None
    texts = repr([request.kind, shared, *rounding, recipe])
    return hashlib.sha256(tensors + texts.encode()).digest()


def tensors_in(message: Message) -> dict[str, ArrayRecord]:
    """Return the records that all clients get alike. Digests among them cover what is coded."""
    records = (record for record in message.content.items() if record[0] != CODED)
    return {part: each for part, each in records if isinstance(each, ArrayRecord) and each}


def digest_of(records: Mapping[str, ArrayRecord]) -> bytes:
    hashed = hashlib.sha256()
    for part in sorted(records):
        for name in sorted(records[part]):
            array = records[part][name]
            header = part, name, array.dtype, tuple(array.shape), len(array.data)
            hashed.update(repr(header).encode())
            hashed.update(array.data)
    return hashed.digest()


@dataclass(frozen=True)
class StepReply:
    """Answers a `MaskStep`. It holds only keys, shares and signatures."""

    answer: Answer

    def to_content(self) -> RecordDict:
        return RecordDict({MASKS: ConfigRecord({"answer": encode(self.answer)})})

    @classmethod
    def read(cls, reply: Message) -> Self:
        record = reply.content.get(MASKS)
        if not isinstance(record, ConfigRecord):
            raise BadReplyError("its reply is not masked")
        if "declined" in record:
            raise BadReplyError(printable(str(record["declined"])))
        return cls(read_answer(str(record.get("answer"))))


@dataclass(frozen=True)
class Declined:
    """Refuses one masked sum. Unlike an error, it spares the other requests of its batch."""

    reason: str

    def to_content(self) -> RecordDict:
        return RecordDict({MASKS: ConfigRecord({"declined": self.reason})})


@dataclass(frozen=True)
class Masked:
    """Answers a request that carries a `MaskOrder`."""

    clear: Reply  # what goes beside the sum
    names: list[str]  # of the tensors in the words, each as "part/name"; these do not travel
    uploaded: Uploaded
    arrays: Arrays
    ring: Ring | None

    def to_content(self) -> RecordDict:
        content = self.clear.to_content()
        content.update(StepReply(self.uploaded).to_content())
        # The higher bits are outside the ring.
        pieces = self.arrays[WORDS].astype("<i8", copy=False).view("<u2").reshape(-1, 4)[:, :HALVES]
        packed = {PACKED: Array(self.ring.pack(self.arrays))} if self.ring else {}
        content[MASKED] = ArrayRecord({WORDS: Array(np.ascontiguousarray(pieces)), **packed})
        return content


def read_words(reply: Message, size: int) -> NDArray[np.int64]:
    """Return the masked words of a reply, of which there must be `size`."""
    words = np.zeros((size, 4), "<u2")
    words[:, :HALVES] = _read(reply, WORDS, (size, HALVES), np.dtype("<u2"))
    return words.view("<i8").ravel()


def read_packed(reply: Message, ring: Ring, schema: Bundle) -> Arrays:
    """Return the masked arrays of a reply's compressed tensors."""
    packed = _read(reply, PACKED, (ring.packed_bytes(schema),), np.dtype("u1"))
    return ring.unpack(packed, schema)


def _read(reply: Message, name: str, shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    record = reply.content.get(MASKED)
    array = record.get(name) if isinstance(record, ArrayRecord) else None
    if array is None or array.stype != SType.NUMPY or tuple(array.shape) != shape:
        raise BadReplyError("its masked upload is not of the size asked for")
    # The values end the .npy file, whose header is then not needed.
    if (start := len(array.data) - math.prod(shape) * dtype.itemsize) < 0:
        raise BadReplyError("its masked upload is cut short")
    return np.frombuffer(array.data, dtype, offset=start).reshape(shape)
