"""A message batch: several requests for one node, or their replies, as one message.

On a real device each message starts a process, which takes longer than a small model's training.
"""

import logging
from collections.abc import Sequence

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedweave.federation import protocol

KINDS, ERRORS, NOTICE = "kinds", "errors", "notice"
ABSENCE_BY_CODE = {
    ErrorCode.MESSAGE_UNAVAILABLE: protocol.TOO_LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: protocol.TOO_LATE,
    ErrorCode.NODE_UNAVAILABLE: protocol.OFFLINE,
    ErrorCode.CLIENT_APP_CRASHED: protocol.DROPPED_OUT,
}

log = logging.getLogger(__name__)


def pack(messages: Sequence[Message], label: dict[str, str]) -> RecordDict:
    content = RecordDict()
    for place, message in enumerate(messages):
        for key, record in () if message.has_error() else message.content.items():
            content[f"{place}/{key}"] = record
    kinds = [message.metadata.message_type for message in messages]
    errors = [str(message.error.reason) if message.has_error() else "" for message in messages]
    content["label"] = ConfigRecord({**label, KINDS: kinds, ERRORS: errors})
    return content


def read_label(batch: Message) -> ConfigRecord:
    return batch.content.config_records.get("label", ConfigRecord())


def unpack_requests(batch: Message) -> list[Message]:
    node = batch.metadata.dst_node_id
    kinds = protocol.read_texts(read_label(batch), KINDS)
    return [Message(_content(batch, place), node, kind) for place, kind in enumerate(kinds)]


def unpack_replies(batch: Message, requests: Sequence[Message]) -> list[Message]:
    """One for each request, even if the batch as a whole failed."""
    if batch.has_error():
        reason = ABSENCE_BY_CODE.get(batch.error.code) or batch.error.reason or "it failed"
        return [protocol.refusal(request, reason) for request in requests]
    label = read_label(batch)
    if notice := label.get(NOTICE):
        log.warning("Node %d: %s", batch.metadata.src_node_id, protocol.printable(str(notice)))
    if len(errors := protocol.read_texts(label, ERRORS)) != len(requests):
        errors = ["its reply is not in the form asked for"] * len(requests)
    return [
        protocol.refusal(request, error)
        if error
        else Message(_content(batch, place), reply_to=request)
        for place, (request, error) in enumerate(zip(requests, errors, strict=True))
    ]


def _content(batch: Message, place: int) -> RecordDict:
    prefix = f"{place}/"
    records = batch.content.items()
    return RecordDict({key[len(prefix) :]: each for key, each in records if key.startswith(prefix)})
