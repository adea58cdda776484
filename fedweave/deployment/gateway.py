"""Serves the only port that devices reach.

A SuperLink serves its Control API beside its Fleet API and asks nobody who they are, so whoever
could reach it could register keys and run code. It therefore listens on loopback, and this passes
on the Fleet API alone, in which Flower authenticates each node.
"""

import ssl
import time
from base64 import b64decode
from contextlib import suppress
from functools import partial
from importlib.metadata import version

import httpx
from flwr.proto.message_pb2 import PullObjectResponse
from google.protobuf.message import DecodeError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedweave import __version__
from fedweave.core.flower_internals import PUBLIC_KEY_HEADER
from fedweave.deployment.admission import Admission
from fedweave.deployment.credentials import fingerprint
from fedweave.deployment.held_polls import HeldPolls
from fedweave.deployment.incoming import IncomingReplies, TooLargeError
from fedweave.deployment.kit import ServerFolder
from fedweave.deployment.meter import Meter
from fedweave.federation.version import Release
from fedweave.store.fleet_records import ABOUT_HEADER

FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
ABOUT = "/fedweave/about"
MAX_BODY_BYTES = 2**24  # Flower sends arrays in pieces of 5 MiB
# These describe one hop, and not what is passed on.
HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "content-encoding"}
UPSTREAM_TIMEOUT_SECONDS = 300


class Gateway:
    def __init__(self, server: ServerFolder) -> None:
        self._admission, self._replies = Admission(server), IncomingReplies(server.records)
        self._meter, self._polls = Meter(server.records), HeldPolls()
        self._superlink = httpx.AsyncClient(
            base_url=f"https://{server.settings().control_address}/v1/fleet/",
            verify=ssl.create_default_context(cafile=server.authority),
            timeout=UPSTREAM_TIMEOUT_SECONDS,
            trust_env=False,
        )

    def app(self) -> Starlette:
        routes = [
            Route(f"/v1/fleet/{call}", partial(self._serve, call), methods=["POST"])
            for call in FLEET_CALLS
        ]
        return Starlette(routes=[*routes, Route(ABOUT, self._about, methods=["GET", "POST"])])

    async def _serve(self, call: str, request: Request) -> Response:
        address, key = request.client.host if request.client else "", b""
        with suppress(ValueError):
            key = b64decode(request.headers.get(PUBLIC_KEY_HEADER, ""))
        if (client := self._admission.client_of(fingerprint(key))) is None:
            self._admission.note_stranger(fingerprint(key), address)
            # On 401 a SuperNode ends without a word, and on 412 it says that it was turned away.
            return Response(status_code=412 if call == "activate-node" else 401)
        try:
            body, (reply,) = await _read(request), _numbers(request, "bytes")
            answer = await self._forward(call, request, body, client)
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)  # on which a SuperNode tries again
        except TooLargeError:
            return Response(status_code=413)
        except (DecodeError, ValueError):
            return Response(status_code=400)
        if answer.is_success:
            self._meter.count(client, call, body, answer.content, reply)
        about = request.headers.get(ABOUT_HEADER)
        self._admission.note_call(call, client, address, answer.status_code, about)
        kept = {key: value for key, value in answer.headers.items() if key not in HOP_HEADERS}
        return Response(answer.content, answer.status_code, kept)

    async def _forward(
        self, call: str, request: Request, body: bytes, client: int
    ) -> httpx.Response:
        headers = [pair for pair in request.headers.raw if pair[0].decode() not in HOP_HEADERS]

        async def post(call: str, body: bytes) -> httpx.Response:
            return await self._superlink.post(call, content=body, headers=headers)

        self._polls.note_call(client, call)
        if call == "pull-messages":
            (seconds,) = _numbers(request, "wait")
            return await self._polls.answer(client, body, post, seconds, request.is_disconnected)
        if call == "push-messages":
            return await self._replies.begin(client, body, post)
        if call == "push-object":
            place = _numbers(request, "offset", "total", "refused")
            return await self._replies.add(client, body, post, *place)
        answer = await post(call, body)
        if call == "pull-object" and answer.is_success:
            return _piece_of(answer, *_numbers(request, "offset", "length"))
        if call in ("activate-node", "deactivate-node") and answer.is_success:
            await self._replies.discard(client, post)
        return answer

    async def _about(self, request: Request) -> Response:
        """Answer a device's check. A stranger learns only that it is not admitted."""
        if (client := self._admission.client_of(request.query_params.get("key", ""))) is None:
            return Response(status_code=403)
        with suppress(ClientDisconnect, TooLargeError):
            await _read(request)  # with which it tries whether an upload gets through
        versions = {**Release.here().as_dict(), "fedweave": __version__, "flwr": version("flwr")}
        return JSONResponse({**versions, "time": time.time(), "device": client})


def _numbers(request: Request, *names: str) -> list[int]:
    """Read the numbers in a call's query. Flower's own SuperNode gives none."""
    numbers = [int(request.query_params.get(name, 0)) for name in names]
    if min(numbers) < 0:
        raise ValueError(numbers)
    return numbers


def _piece_of(whole: httpx.Response, offset: int, length: int) -> httpx.Response:
    if not offset and not 0 < length < len(whole.content):
        return whole
    part = PullObjectResponse.FromString(whole.content)
    part.object_content = part.object_content[offset : offset + length]
    return httpx.Response(200, content=part.SerializeToString())


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError
    return bytes(body)
