"""Wraps all uses of Flower's private parts. `tests/test_flower_internals.py` guards them."""

# ruff: noqa: N802  # Flower names the methods of its client

import importlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, Self
from unittest.mock import patch
from urllib.parse import urlencode

import httpx
from flwr.app import Array, ArrayRecord, Message
from flwr.common.constant import SUPERLINK_NODE_ID, SType
from flwr.proto.fab_pb2 import GetFabResponse
from flwr.proto.fleet_pb2 import DeactivateNodeRequest, PullMessagesResponse, PushMessagesResponse
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatResponse
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.task_identity import TaskIdentity

from fedweave.core.proxies import ignoring_proxies

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
    from flwr.supercore.control import ControlHttpClient

PUBLIC_KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
UPLOAD_PATIENCE_SECONDS = 7 * 86400

FleetCall = Callable[..., Any]
"""Makes one call of the Fleet API with a request. Keywords but `timeout` go into its URL."""


def assume_identity(run_id: int, node: int = SUPERLINK_NODE_ID) -> None:
    """Let this process make messages, which outside Flower's own app processes it cannot."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, node


def assign_id(message: Message, message_id: str | None = None) -> str:
    message.metadata.__dict__["_message_id"] = message_id or uuid.uuid4().hex
    return message.metadata.message_id


def record_of(arrays: Mapping[str, tuple[str, tuple[int, ...], bytes]]) -> ArrayRecord:
    """Make a record from each array's type, shape and .npy bytes.

    This skips Flower's checks of its arguments, which take longer than copying a small model.
    """
    record = ArrayRecord()
    held = vars(record)["_data"]
    for name, (dtype, shape, data) in arrays.items():
        held[name] = array = object.__new__(Array)
        vars(array).update(dtype=dtype, shape=shape, stype=SType.NUMPY, data=data)
    return record


def pull_promptly() -> None:
    """Shorten Flower's wait of a second for a message that is announced before its parts."""
    defaults: Any = inflatable_utils.pull_objects.__kwdefaults__
    defaults.update(initial_backoff=0.02, backoff_cap=2)


def wait_for_slow_uploads() -> None:
    """Keep this process's SuperLink from deleting a reply when a part of it takes over 180 s."""
    state: Any = importlib.import_module("flwr.supercore.corestate.in_memory_corestate")
    state.OBJECT_PUSH_SESSION_TTL_SECONDS = UPLOAD_PATIENCE_SECONDS


def control_client(address: str, authority: Path) -> "ControlHttpClient":
    from flwr.supercore.control import ControlHttpClient

    with ignoring_proxies():
        return ControlHttpClient.from_server_address(address, False, authority.read_bytes(), [])


class MessageStore:
    """Reads and deletes the messages that a SuperLink holds for a ServerApp, and never waits."""

    def __init__(self, grid: Any) -> None:
        self._client = grid._runtime_client
        self._caller = {"node": grid.node, "run_id": grid.run.run_id}

    @classmethod
    def behind(cls, grid: object) -> Self | None:
        return cls(grid) if hasattr(type(grid), "_runtime_client") else None

    def announced(self, requests: Iterable[str]) -> dict[str, list[str]]:
        """Return the ids of each new reply's parts, its own last, by the id of its request."""
        found = self._client.PullMessages(PullAppMessagesRequest(message_ids=requests))
        return {
            reply.metadata.reply_to_message_id: [
                part.object_id for part in iterate_object_tree(tree)
            ]
            for reply, tree in zip(found.messages_list, found.message_object_trees, strict=True)
        }

    def take(self, parts: Sequence[str]) -> Message | None:
        """Remove and return a message if it is whole. Raises LookupError if it was deleted."""
        contents = {}
        for part in dict.fromkeys(reversed(parts)):  # the last to be uploaded comes first
            found = self._client.PullObject(PullObjectRequest(object_id=part, **self._caller))
            if not found.object_found:
                raise LookupError(part)
            if not found.object_available:
                return None
            contents[part] = found.object_content
        self.delete(parts[-1])
        return _inflate(parts[-1], contents)

    def delete(self, message_id: str) -> None:
        request = ConfirmMessageReceivedRequest(message_object_id=message_id, **self._caller)
        self._client.ConfirmMessageReceived(request)


class NodeHooks(Protocol):
    is_polling: bool  # and so needs no heartbeat of its own
    reply_bytes: int  # of its latest reply, which the server is told in advance

    def connect(self) -> httpx.Client:
        """Return the client for every call to the server."""

    def poll(self, request: object, call: FleetCall) -> PullMessagesResponse: ...

    def push(self, part: PushObjectRequest, call: FleetCall) -> PushObjectResponse: ...

    def pull(self, part: PullObjectRequest, call: FleetCall) -> PullObjectResponse: ...

    def earlier_node(self) -> int | None:
        """Return the id under which this device may still count as online, having been killed."""

    def on_joined(self, node: int) -> None: ...

    def on_idle(self) -> None:
        """Waits, after a poll that brought no message."""

    def answer(self, request: Message, has_ended: Callable[[], bool]) -> Message:
        """Return the reply. `has_ended` asks the server whether the request's run is over."""


def run_supernode(
    address: str, authority: Path, key: "EllipticCurvePrivateKey", hooks: NodeHooks
) -> None:
    """Run Flower's SuperNode so that it hands each message straight to `hooks`.

    So there is no task to claim or to keep alive, no port is opened, and the code that comes with
    a run is never fetched.
    """
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supernode.nodestate import NodeStateFactory

    loop: Any = importlib.import_module("flwr.supernode.start_client_internal")
    states, push_replies = NodeStateFactory(ObjectStoreFactory()), loop._push_messages
    client_class = _fleet_client(hooks)

    def answer_and_push(state: Any, object_store: Any, **connection: Any) -> None:
        (envelope,) = state.get_messages_legacy(is_reply=False)
        message_id = envelope.metadata.message_id
        assume_identity(envelope.metadata.run_id, state.get_node_id())
        state.record_message_processing_start(message_id)
        has_ended = partial(client_class.joined.has_ended, envelope)
        reply = hooks.answer(_take(object_store, message_id), has_ended)
        loop._insert_message(reply, state, object_store)
        state.record_message_processing_end(message_id)
        push_replies(state=state, object_store=object_store, **connection)

    pull_promptly()
    idling = SimpleNamespace(sleep=lambda _: hooks.on_idle())
    with (
        patch.multiple(loop, _push_messages=answer_and_push, time=idling),
        patch.object(loop, "get_fused_config_from_fab", lambda *_: {}),
        patch.multiple(states.state(), create_task=lambda **_: 1, store_fab=lambda _: ""),
        patch("flwr.supernode.fleet_http_connection.FleetHttpClient", client_class),
    ):
        loop.start_client_internal(
            state_factory=states,
            server_address=address,
            node_config={},
            root_certificates=authority.read_bytes(),
            authentication_keys=(key, key.public_key()),
            isolation="process",  # or it would start a SuperExec
        )


def _take(store: Any, message_id: str) -> Message:
    parts = iterate_object_tree(store.get_object_tree(message_id))
    contents = {part.object_id: store.get(part.object_id) for part in parts}
    store.delete(message_id)
    return _inflate(message_id, contents)


def _inflate(message_id: str, contents: dict[str, bytes]) -> Message:
    message = inflatable_utils.inflate_object_from_contents(message_id, contents)
    assert isinstance(message, Message)
    assign_id(message, message_id)
    return message


def _fleet_client(hooks: NodeHooks) -> Any:
    from flwr.supernode.fleet_http_client import FleetHttpClient

    class HookedClient(FleetHttpClient):
        joined: "HookedClient"

        def __init__(self, *arguments: Any, **options: Any) -> None:
            with ignoring_proxies():
                super().__init__(*arguments, **options)
            self._client = hooks.connect()

        def ActivateNode(self, request: Any) -> Any:
            # The SuperLink would turn it away until its last heartbeat expired, for up to a minute.
            if earlier := hooks.earlier_node():
                with suppress(httpx.HTTPStatusError):
                    self.DeactivateNode(DeactivateNodeRequest(node_id=earlier))
            response = super().ActivateNode(request)
            HookedClient.joined = self
            hooks.on_joined(response.node_id)
            return response

        def GetFab(self, request: Any) -> GetFabResponse:
            return GetFabResponse()

        def SendNodeHeartbeat(self, request: Any) -> Any:
            if hooks.is_polling:
                return SendNodeHeartbeatResponse(success=True)
            return super().SendNodeHeartbeat(request)

        def PullMessages(self, request: Any) -> PullMessagesResponse:
            return hooks.poll(request, partial(self._call, "PullMessages", PullMessagesResponse))

        def PushMessages(self, request: Any) -> Any:
            size = hooks.reply_bytes
            return self._call("PushMessages", PushMessagesResponse, request, bytes=size)

        def PushObject(self, request: PushObjectRequest) -> PushObjectResponse:
            return hooks.push(request, partial(self._call, "PushObject", PushObjectResponse))

        def PullObject(self, request: PullObjectRequest) -> PullObjectResponse:
            return hooks.pull(request, partial(self._call, "PullObject", PullObjectResponse))

        def has_ended(self, request: Message) -> bool:
            about = request.metadata
            node = Node(node_id=about.dst_node_id)
            try:
                super().PullObject(PullObjectRequest(node=node, run_id=about.run_id))
            except httpx.HTTPStatusError as error:
                return error.response.status_code == httpx.codes.FORBIDDEN
            except httpx.TransportError:
                pass  # the link is down, and the work may still count
            return False

        def _unary_unary(self, **call: Any) -> Any:
            try:
                return super()._unary_unary(**call)
            except httpx.TransportError as error:
                # Flower gives up on any error that mentions TLS, even on a line that is only cut.
                if "EOF" in str(error):
                    raise httpx.ReadError("the link failed") from error
                raise

        def _call(
            self,
            method: str,
            response_type: Any,
            request: Any,
            timeout: float | None = None,
            **query: int,
        ) -> Any:
            return self._unary_unary(
                path=f"/v1/fleet/{method[:4]}-{method[4:]}?{urlencode(query)}".lower(),
                rpc_method=f"/flwr.proto.Fleet/{method}",
                request=request,
                response_type=response_type,
                timeout=timeout,
            )

    return HookedClient
