"""A device's pieces against the gateway's joining, with Flower's own store behind that."""

import asyncio
import random

import httpx
import pytest
from flwr.app import ConfigRecord
from flwr.proto.fleet_pb2 import PushMessagesRequest, PushMessagesResponse
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    Message,
    Metadata,
    ObjectTree,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)
from flwr.supercore.object_store import ObjectStoreFactory

from fedweave.deployment.incoming import IncomingReplies
from fedweave.deployment.pieces import DroppedError, Pieces, PieceSize
from fedweave.store.fleet_records import FleetRecords

PART = ConfigRecord({"values": random.Random(0).randbytes(900_000)})
CONTENT, RUN = PART.deflate(), 5


def failure(status):
    request = httpx.Request("POST", "https://127.0.0.1")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status))


class Server:
    """Has been announced a reply of one part. `link(number, size)` may fail each piece."""

    def __init__(self, folder, link=lambda *_: None, limit=10**6):
        self.store, self.records = ObjectStoreFactory().store(), FleetRecords(folder)
        self.link, self.sizes, self.has_ended = link, [], False
        self.records.open_run(RUN, folder, limit)
        self._replies = IncomingReplies(self.records)
        about = Metadata(run_id=RUN, message_id=PART.object_id, reply_to_message_id="request")
        body = PushMessagesRequest(messages_list=[Message(metadata=about)]).SerializeToString()
        asyncio.run(self._replies.begin(0, body, self._superlink))

    async def _superlink(self, call, body):
        if self.has_ended:
            return httpx.Response(403)
        answer = PushObjectResponse(stored=True)
        if call == "push-messages":
            parts = self.store.preregister(RUN, ObjectTree(object_id=PART.object_id))
            answer = PushMessagesResponse(objects_to_push=parts, session_id="secret")
        elif call == "push-object":
            part = PushObjectRequest.FromString(body)
            self.store.put(part.object_id, part.object_content)
        elif call == "pull-object":
            part = PullObjectRequest.FromString(body).object_id
            answer = PullObjectResponse(object_found=part in self.store)
        else:
            self.store.delete(ConfirmMessageReceivedRequest.FromString(body).message_object_id)
        return httpx.Response(200, content=answer.SerializeToString())

    def call(self, piece, **place):
        self.sizes.append(len(piece.object_content))
        lost = self.link(len(self.sizes), self.sizes[-1])
        adding = self._replies.add(0, piece.SerializeToString(), self._superlink, **place)
        answer = asyncio.run(adding)
        if lost or not answer.is_success:
            raise lost or failure(answer.status_code)
        return PushObjectResponse.FromString(answer.content)

    def upload(self):
        part = PushObjectRequest(
            object_id=PART.object_id, object_content=CONTENT, session_id="secret"
        )
        return insisting(Pieces().push, part, self.call)


def insisting(transfer, *arguments):
    """Call again after a ReadError, as Flower does."""
    for _ in range(100):
        try:
            return transfer(*arguments)
        except httpx.ReadError:
            continue
    raise AssertionError("no end")


def limited_to(most):
    def link(_, size):
        if size > most:
            raise failure(413)

    return link


@pytest.mark.parametrize("error", [httpx.ReadTimeout(""), httpx.ConnectError("SSL"), failure(504)])
def test_an_upload_goes_on_where_it_stopped_and_a_repeated_piece_counts_once(tmp_path, error):
    server = Server(tmp_path, lambda number, _: error if number % 3 == 2 else None, 901_000)
    assert server.upload().stored
    assert server.store.get(PART.object_id) == CONTENT
    assert sum(server.sizes) - sum(server.sizes[1::3]) == len(CONTENT)


def test_an_upload_whose_last_answer_is_lost_succeeds(tmp_path):
    def link(number, _):
        return httpx.ReadError("") if number == 3 else None  # after 64 and 512 KiB

    server = Server(tmp_path, link)
    assert server.upload().stored
    assert sum(server.sizes[:3]) == len(CONTENT)
    assert server.store.get(PART.object_id) == CONTENT


def test_pieces_shrink_to_a_proxys_limit_and_stay_below_it(tmp_path):
    server = Server(tmp_path, limited_to(20_000))
    assert server.upload().stored
    assert server.store.get(PART.object_id) == CONTENT
    assert server.sizes[:3] == [65536, 32768, 16384]
    assert max(server.sizes[2:]) == 16384


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"link": limited_to(5000)}, "refuses a body of 8 kB as too large (HTTP 413)"),
        ({"limit": 300_000}, "larger than the 0.3 MB that the run allows"),
    ],
)
def test_a_reply_that_cannot_come_is_deleted_with_its_cause(tmp_path, options, reason):
    server = Server(tmp_path, **options)
    with pytest.raises(DroppedError):
        server.upload()
    assert PART.object_id not in server.store
    assert reason in server.records.device(0)["last_error"]
    assert server.records.device(0)["refused_reply_to"] == "request"


def test_an_upload_stops_at_the_next_piece_once_nobody_wants_it(tmp_path):
    late, ended = Server(tmp_path), Server(tmp_path)
    late.store.delete(PART.object_id)
    ended.has_ended = True
    with pytest.raises(DroppedError, match="has dropped it"):
        late.upload()
    with pytest.raises(httpx.HTTPStatusError):
        ended.upload()
    assert len(late.sizes) == len(ended.sizes) == 1


@pytest.mark.parametrize("size", [10, 2**16, 2**16 + 1, 900_000])
def test_a_download_that_is_cut_fetches_no_byte_twice(size):
    served = []

    def call(_, offset, length):
        served.append(None if len(served) % 2 else CONTENT[:size][offset : offset + length])
        if served[-1] is None:
            raise httpx.RemoteProtocolError("cut")
        return PullObjectResponse(object_found=True, object_content=served[-1])

    whole = insisting(Pieces().pull, PullObjectRequest(object_id="part"), call)
    assert whole.object_content == b"".join(filter(None, served)) == CONTENT[:size]


def test_a_piece_takes_four_seconds_on_a_slow_link_and_is_a_whole_part_on_a_fast_one():
    def settled(bytes_a_second):
        size = PieceSize()
        for _ in range(4):
            size.note_time(size.bytes, size.bytes / bytes_a_second)
        return size.bytes

    assert settled(12_500) == pytest.approx(50_000, abs=2)  # 0.1 Mbit/s
    assert settled(10**8) > 5 * 2**20
