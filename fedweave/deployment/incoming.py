"""Joins the pieces of each device's reply, and stops one that grows past its run's limit.

A SuperNode announces a reply, and then pushes its parts. A reply that will never be whole is
deleted, which tells the ServerApp not to wait for it.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import httpx
from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    Message,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)

from fedweave.deployment.pieces import proxy_refuses
from fedweave.store.fleet_records import FleetRecords

Post = Callable[[str, bytes], Awaitable[httpx.Response]]
"""Makes a call of the Fleet API in the device's name."""

LARGEST_REPLY_BYTES = 2**30  # in the run of another app, which states no limit


class TooLargeError(Exception):
    """Stops a call from being passed on."""


@dataclass
class Reply:
    answers: str  # the id of its request
    deletion: ConfirmMessageReceivedRequest  # which is how Flower is told to drop a message
    limit: int
    size: int = 0
    sessions: set[str] = field(default_factory=set)  # secret, so they vouch for the caller
    missing: dict[str, bytearray] = field(default_factory=dict)  # each part, as far as it has come

    def forget(self) -> None:
        self.sessions.clear()
        self.missing.clear()


class IncomingReplies:
    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._latest: dict[int, Reply] = {}  # by device, which answers one request at a time

    async def begin(self, client: int, body: bytes, post: Post) -> httpx.Response:
        announced = PushMessagesRequest.FromString(body)
        about = next(iter(announced.messages_list), Message()).metadata
        reply = self._latest.get(client)
        if not reply or reply.answers != about.reply_to_message_id:
            deletion = ConfirmMessageReceivedRequest(
                node=announced.node, run_id=about.run_id, message_object_id=about.message_id
            )
            limit = self._records.run(about.run_id).get("largest_reply", LARGEST_REPLY_BYTES)
            reply = Reply(about.reply_to_message_id, deletion, limit)
        if reply.size + len(body) > reply.limit:
            raise TooLargeError
        if not (answer := await post("push-messages", body)).is_success:
            return answer  # and nothing is changed, for the caller may not hold the key
        if reply is not self._latest.get(client):
            await self.discard(client, post)
            self._latest[client] = reply
        accepted = PushMessagesResponse.FromString(answer.content)
        reply.size += len(body)
        reply.sessions.add(accepted.session_id)
        reply.missing = {part: bytearray() for part in accepted.objects_to_push} | reply.missing
        return answer

    async def add(
        self,
        client: int,
        body: bytes,
        post: Post,
        offset: int = 0,
        total: int = 0,
        refused: int = 0,
    ) -> httpx.Response:
        """Take the piece at `offset` of a part of `total` bytes, and pass on a part that is whole.

        With `refused`, the device says that a proxy lets no piece of that size through.
        """
        piece, reply = PushObjectRequest.FromString(body), self._latest.get(client)
        if not reply or piece.session_id not in reply.sessions:
            return _stored(False)
        if refused:
            return await self._refuse(client, proxy_refuses(refused), post)
        if (held := reply.missing.get(piece.object_id)) is None:
            return _stored(True)  # already, but the device did not hear it
        if offset > len(held):
            return _stored(False)
        new = piece.object_content[len(held) - offset :]  # a piece may come twice
        reply.size += len(new)
        if reply.size > reply.limit:
            reason = f"its reply is larger than the {reply.limit / 1e6:.1f} MB that the run allows"
            return await self._refuse(client, reason, post)
        held += new
        if len(held) < total:
            return await self._ask_if_wanted(reply, post)
        piece.object_content = bytes(held)
        answer = await post("push-object", piece.SerializeToString())
        if answer.is_success and PushObjectResponse.FromString(answer.content).stored:
            reply.missing.pop(piece.object_id, None)
        return answer

    async def discard(self, client: int, post: Post) -> None:
        """Delete the device's latest reply, unless it is whole."""
        if (reply := self._latest.get(client)) and reply.missing:
            reply.forget()
            await post("confirm-message-received", reply.deletion.SerializeToString())

    async def _ask_if_wanted(self, reply: Reply, post: Post) -> httpx.Response:
        """Answer a piece. The upload stops here if its run has ended or has dropped the reply."""
        of = reply.deletion
        question = PullObjectRequest(node=of.node, run_id=of.run_id, object_id=of.message_object_id)
        answer = await post("pull-object", question.SerializeToString())
        if answer.is_success:
            if PullObjectResponse.FromString(answer.content).object_found:
                return _stored(True)
            answer = _stored(False)
        if answer.is_success or answer.status_code == httpx.codes.FORBIDDEN:
            reply.forget()
        return answer

    async def _refuse(self, client: int, reason: str, post: Post) -> httpx.Response:
        self._records.audit("refused", device=client, reason=reason)
        self._records.note_error(client, reason, refused_reply_to=self._latest[client].answers)
        await self.discard(client, post)
        return _stored(False)


def _stored(is_stored: bool) -> httpx.Response:
    return httpx.Response(200, content=PushObjectResponse(stored=is_stored).SerializeToString())
