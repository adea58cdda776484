"""Defines how a masked sum travels: the order to mask a reply, and the replies under masks.

The other steps have a request of their own, `MaskStep`. The masked upload is the reply to
an ordinary request that carries a `MaskOrder`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import SType
from numpy.typing import NDArray
from pydantic import ValidationError

from fedweave.core.settings.values import Section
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
from fedweave.federation.quantizer import RING_BITS, Integers, Quantizer
from fedweave.federation.refusals import printable
from fedweave.federation.replies import Reply
from fedweave.federation.requests import ClientRequest
from fedweave.federation.version import KEY_PREFIX

MASKS, MASKED = f"{KEY_PREFIX}masks", f"{KEY_PREFIX}masked"  # records of a message
WORDS = "words"  # the one array of a masked sum
HALVES = RING_BITS // 16  # 16-bit pieces of a word

# The fields of a request that may differ among the clients of one sum.
OWN_FIELDS = {"state", "device", "as_newcomer", "held"}

SIMULATED_RUN = "simulation"  # in place of the name that a run has on devices
HANDSHAKE_SLOT = Slot(purpose="handshake", round=0)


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


def context_of(request: ClientRequest, tensors: bytes, quantizer: Quantizer, recipe: str) -> bytes:
    """Digest what all clients of a sum must have been sent alike, or their masks do not cancel."""
    shared = request.model_dump_json(exclude=OWN_FIELDS)
    texts = repr([request.kind, shared, quantizer.model_dump_json(), recipe])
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
    words: Integers

    def to_content(self) -> RecordDict:
        content = self.clear.to_content()
        content.update(StepReply(self.uploaded).to_content())
        # The higher bits are outside the ring.
        pieces = self.words.astype("<i8", copy=False).view("<u2").reshape(-1, 4)[:, :HALVES]
        content[MASKED] = ArrayRecord({WORDS: Array(np.ascontiguousarray(pieces))})
        return content


def read_words(reply: Message, size: int) -> NDArray[np.int64]:
    """Return the masked words of a reply, of which there must be `size`."""
    record = reply.content.get(MASKED)
    array = record.get(WORDS) if isinstance(record, ArrayRecord) else None
    if array is None or array.stype != SType.NUMPY or tuple(array.shape) != (size, HALVES):
        raise BadReplyError("its masked upload is not of the size asked for")
    # The values end the .npy file, whose header is then not needed.
    if (start := len(array.data) - size * HALVES * 2) < 0:
        raise BadReplyError("its masked upload is cut short")
    words = np.zeros((size, 4), "<u2")
    words[:, :HALVES] = np.frombuffer(array.data, "<u2", offset=start).reshape(size, HALVES)
    return words.view("<i8").ravel()
