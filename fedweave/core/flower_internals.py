"""Wraps all uses of Flower's private parts. `tests/test_flower_internals.py` guards them."""

import importlib
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol
from unittest.mock import patch

import httpx
from flwr.app import Array, ArrayRecord, Message
from flwr.common.constant import SUPERLINK_NODE_ID, SType
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.task_identity import TaskIdentity

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
    from flwr.supercore.control import ControlHttpClient

PUBLIC_KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER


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


def control_client(address: str, authority: Path) -> "ControlHttpClient":
    from flwr.supercore.control import ControlHttpClient

    return ControlHttpClient.from_server_address(address, False, authority.read_bytes(), [])


class NodeHooks(Protocol):
    headers: Mapping[str, str]
    """For every call to the server."""

    def earlier_node(self) -> int | None:
        """Return the id under which this device may still count as online, having been killed."""

    def on_joined(self, node: int) -> None: ...

    def on_idle(self) -> None:
        """Waits, after a poll that brought no message."""

    def answer(self, request: Message) -> Message: ...


def run_supernode(
    address: str, authority: Path, key: "EllipticCurvePrivateKey", hooks: NodeHooks
) -> None:
    """Run Flower's SuperNode so that it hands each message straight to `hooks`.

    So there is no task to claim or to keep alive, no port is opened, and the code that comes with
    a run is never unpacked.
    """
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.nodestate import NodeStateFactory

    loop: Any = importlib.import_module("flwr.supernode.start_client_internal")
    states, push_replies = NodeStateFactory(ObjectStoreFactory()), loop._push_messages

    def answer_and_push(state: Any, object_store: Any, **connection: Any) -> None:
        (envelope,) = state.get_messages_legacy(is_reply=False)
        message_id = envelope.metadata.message_id
        assume_identity(envelope.metadata.run_id, state.get_node_id())
        state.record_message_processing_start(message_id)
        loop._insert_message(hooks.answer(_take(object_store, message_id)), state, object_store)
        state.record_message_processing_end(message_id)
        push_replies(state=state, object_store=object_store, **connection)

    pull_promptly()
    idling = SimpleNamespace(sleep=lambda _: hooks.on_idle())
    with (
        patch.multiple(loop, _push_messages=answer_and_push, time=idling),
        patch.object(states.state(), "create_task", lambda **_: 1),
        patch.object(
            FleetHttpClient, "ActivateNode", _joining(FleetHttpClient.ActivateNode, hooks)
        ),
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
    message = inflatable_utils.inflate_object_from_contents(message_id, contents)
    assert isinstance(message, Message)
    assign_id(message, message_id)
    return message


def _joining(activate: Callable[..., Any], hooks: NodeHooks) -> Callable[..., Any]:
    from flwr.proto.fleet_pb2 import DeactivateNodeRequest

    def sign_off_and_activate(client: Any, request: Any) -> Any:
        client._client.headers.update(hooks.headers)
        # The SuperLink would turn it away until its last heartbeat expired, for up to a minute.
        if earlier := hooks.earlier_node():
            with suppress(httpx.HTTPStatusError):
                client.DeactivateNode(DeactivateNodeRequest(node_id=earlier))
        response = activate(client, request)
        hooks.on_joined(response.node_id)
        return response

    return sign_off_and_activate
