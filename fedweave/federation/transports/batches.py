"""Packs several requests for one device, or their replies, into one message.

A message to a real device and back can take longer than a small model's training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.refusals import printable
from fedweave.federation.requests import Assignment, Batch
from fedweave.federation.transports.folding import fold_records, unfold_records
from fedweave.federation.transports.inlining import inline_arrays, restore_arrays
from fedweave.federation.transports.starts import leave_out

MALFORMED = "its reply is not in the form asked for"


def pack_requests(
    assignment: Assignment,
    requests: Sequence[Message],
    extra: RecordDict | None = None,
    held: ArrayRecord | None = None,
) -> RecordDict:
    """Pack the requests, without the tensors that the device has `held` from the start."""
    kinds = [request.metadata.message_type for request in requests]
    contents = [leave_out(each.content, held) if held else each.content for each in requests]
    content = Batch(assignment=assignment, kinds=kinds).to_content()
    content.update(fold_records(_merged(contents)))
    content.update(extra or {})
    return inline_arrays(content)


def unpack_requests(message: Message) -> tuple[Assignment, list[Message], RecordDict]:
    """Return the assignment, the requests, and all records, among which are any extra ones."""
    batch, node = Batch.read(message), message.metadata.dst_node_id
    content = unfold_records(restore_arrays(message.content))
    requests = [Message(_part(content, at), node, kind) for at, kind in enumerate(batch.kinds)]
    return batch.assignment, requests, content


@dataclass(frozen=True)
class BatchReply:
    """Answers a `Batch`. A device that fails at one of its requests refuses them all."""

    contents: list[RecordDict]  # of the reply to each request
    notices: list[str]  # for the server's log

    def to_content(self) -> RecordDict:
        content = fold_records(_merged(self.contents))
        content["about"] = ConfigRecord({"replies": len(self.contents), "notices": self.notices})
        return inline_arrays(content)

    @classmethod
    def read(cls, reply: Message, requests: int) -> Self:
        try:
            content = unfold_records(restore_arrays(reply.content))
        except (ValueError, TypeError, RecursionError) as error:
            raise BadReplyError(MALFORMED) from error
        about = content.config_records.get("about", ConfigRecord())
        if about.get("replies") != requests:
            raise BadReplyError(MALFORMED)
        notices = [printable(each) for each in protocol.read_texts(about, "notices")[:requests]]
        return cls([_part(content, at) for at in range(requests)], notices)


def _merged(contents: Sequence[RecordDict]) -> RecordDict:
    return RecordDict(
        {f"{at}/{key}": record for at, each in enumerate(contents) for key, record in each.items()}
    )


def _part(content: RecordDict, at: int) -> RecordDict:
    prefix = f"{at}/"
    records = content.items()
    return RecordDict({key[len(prefix) :]: each for key, each in records if key.startswith(prefix)})
