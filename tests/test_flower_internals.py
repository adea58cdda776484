"""The private parts of Flower that fedweave relies on. `tests/deployment` runs them."""

import importlib
import inspect
import re

import pytest
from flwr.supercore.corestate.in_memory_corestate import InMemoryCoreState
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.nodestate import NodeStateFactory

from tests.support.processes import PROJECT

LOOP = importlib.import_module("flwr.supernode.start_client_internal")


def arguments(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        ("start_client_internal", ["time.sleep(3)", "_push_messages(", "state_factory.state()"]),
        (
            "_pull_and_store_message",
            [
                "state.create_task(",
                "state.store_message(",
                "pull_objects(",
                "state.store_fab(",
                "get_fused_config_from_fab(",
            ],
        ),
        ("_push_messages", ["state.get_messages_legacy(is_reply=True)"]),
    ],
)
def test_the_supernodes_loop_makes_the_calls_that_are_replaced(function, calls):
    source = inspect.getsource(getattr(LOOP, function))
    assert [call for call in calls if call not in source] == []


def test_what_is_called_takes_the_same_arguments():
    assert arguments(LOOP._push_messages)[:2] == ["state", "object_store"]
    assert arguments(LOOP._insert_message) == ["msg", "state", "store"]
    assert {"initial_backoff", "backoff_cap"} <= pull_objects.__kwdefaults__.keys()
    states = NodeStateFactory(ObjectStoreFactory())
    assert states.state() is states.state()
    for name in ("record_message_processing_start", "record_message_processing_end"):
        assert arguments(getattr(states.state(), name)) == ["message_id"]
    with FleetHttpClient("https://127.0.0.1:1") as client:
        assert "accept" in client._client.headers


def test_what_is_read_or_set_is_still_there():
    assert isinstance(HttpGrid._runtime_client, property)
    sessions = inspect.getsource(InMemoryCoreState.start_session)
    assert "OBJECT_PUSH_SESSION_TTL_SECONDS" in sessions


def test_no_other_file_reaches_into_flowers_runtime():
    private = re.compile(r"flwr\.(supernode|superlink|supercore(?!\.run import Run))")
    sources = (PROJECT / "fedweave").rglob("*.py")
    reaching = [file.name for file in sources if private.search(file.read_text(encoding="utf-8"))]
    assert reaching == ["flower_internals.py"]
