"""Several messages for one node, or their replies, as one message.

On a real device each message starts a process, which takes longer than a small model's training.
"""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Message, RecordDict

from fedweave.federation import protocol

KINDS, ERRORS = "kinds", "errors"


def pack(messages: Sequence[Message], label: dict[str, str]) -> RecordDict:
    content = RecordDict()
    for place, message in enumerate(messages):
        for key, record in () if message.has_error() else message.content.items():
            content[f"{place}/{key}"] = record
    kinds = [message.metadata.message_type for message in messages]
    errors = [str(message.error.reason) if message.has_error() else "" for message in messages]
    content["label"] = ConfigRecord({**label, KINDS: kinds, ERRORS: errors})
    return content


def read_label(parcel: Message) -> ConfigRecord:
    return parcel.content.config_records.get("label", ConfigRecord())


def unpack_requests(parcel: Message) -> list[Message]:
    node = parcel.metadata.dst_node_id
    kinds = _texts(parcel, KINDS)
    return [Message(_content(parcel, place), node, kind) for place, kind in enumerate(kinds)]


def unpack_replies(parcel: Message, requests: Sequence[Message]) -> list[Message]:
    errors = _texts(parcel, ERRORS)
    if len(errors) != len(requests):
        return [
            protocol.refusal(request, "its reply is not in the form asked for")
            for request in requests
        ]
    return [
        protocol.refusal(request, error)
        if error
        else Message(_content(parcel, place), reply_to=request)
        for place, (request, error) in enumerate(zip(requests, errors, strict=True))
    ]


def _content(parcel: Message, place: int) -> RecordDict:
    prefix = f"{place}/"
    records = parcel.content.items()
    return RecordDict({key[len(prefix) :]: each for key, each in records if key.startswith(prefix)})


def _texts(parcel: Message, key: str) -> list[str]:
    return protocol.read_texts(read_label(parcel), key)
