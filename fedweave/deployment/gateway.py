"""The only port that devices reach.

A SuperLink serves its Control API beside its Fleet API and asks nobody who they are, so whoever
could reach it could register keys and run code. It therefore listens on loopback, and this passes
on the Fleet API alone, in which Flower authenticates each node.
"""

import ssl
import time
from importlib.metadata import version

import httpx
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedweave import __version__
from fedweave.deployment.credentials import fingerprint
from fedweave.deployment.kit import ServerFolder

FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
ABOUT = "/fedweave/about"
MAX_BODY_BYTES = 2**24  # Flower sends arrays in pieces of 5 MiB
# These describe one hop, and not what is passed on.
HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "content-encoding"}
UPSTREAM_TIMEOUT_SECONDS = 300


def make_gateway(server: ServerFolder) -> Starlette:
    superlink = httpx.AsyncClient(
        base_url=f"https://{server.facts().control_address}",
        verify=ssl.create_default_context(cafile=server.authority),
        timeout=UPSTREAM_TIMEOUT_SECONDS,
        trust_env=False,
    )

    def proxy_route(path: str) -> Route:
        async def forward(request: Request) -> Response:
            body = bytearray()
            try:
                async for piece in request.stream():
                    body += piece
                    if len(body) > MAX_BODY_BYTES:
                        return Response(status_code=413)
                headers = [
                    pair for pair in request.headers.raw if pair[0].decode() not in HOP_HEADERS
                ]
                answer = await superlink.post(path, content=bytes(body), headers=headers)
            except (httpx.TransportError, ClientDisconnect):
                return Response(status_code=503)  # on which a SuperNode tries again
            kept = {key: value for key, value in answer.headers.items() if key not in HOP_HEADERS}
            return Response(answer.content, answer.status_code, kept)

        return Route(path, forward, methods=["POST"])

    def about(request: Request) -> Response:
        """For a device's check. A stranger learns only that it is not admitted."""
        if request.query_params.get("key", "") not in map(fingerprint, server.admitted()):
            return Response(status_code=403)
        return JSONResponse({"fedweave": __version__, "flwr": version("flwr"), "time": time.time()})

    routes = [proxy_route(f"/v1/fleet/{call}") for call in FLEET_CALLS]
    return Starlette(routes=[*routes, Route(ABOUT, about)])
