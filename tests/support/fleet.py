"""Devices in this process, on a grid where a test decides who is there and who answers."""

from contextlib import chdir
from pathlib import Path

import torch
from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo

from fedweave.conf.compose import compose_settings
from fedweave.core.flower_internals import assign_id
from fedweave.core.settings.inputs import ModelSettings
from fedweave.engines.local import FIRST_NODE_ID, LocalGrid
from fedweave.engines.pool import InProcess
from fedweave.engines.worker import handle
from fedweave.federation.requests import Batch, read_client_request
from fedweave.federation.transports.batches import unpack_requests
from fedweave.federation.transports.starts import WEIGHTS
from fedweave.models.model import build_model
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run
from tests.support.federation import step_of
from tests.support.runs import metrics, without_costs
from tests.support.sites import RECIPE, SHAPE, give_data

ON_DEVICES = ("dataset=devices", *SHAPE, *RECIPE, "rounds=3", "out=run")
PLAIN = "secure=false"  # for a fleet of three that goes on without one; masked, it waits for all


class Fleet(LocalGrid):
    """`before(fleet, client, message)` runs ahead of each message; if true, no reply comes."""

    def __init__(self, sites, before=lambda *_: False):
        size = len(list(sites.glob("site*")))
        super().__init__(InProcess(), size)
        self.online, self.before, self.asked = set(range(size)), before, []
        self.configs = [
            {
                "partition-id": client,
                "dataset.name": "folder",
                "dataset.path": "data",
                "device": "cpu",
            }
            for client in range(size)
        ]
        self.starts, self.key_names, self._replies = [0] * size, [""] * size, {}
        for client in range(size):
            give_data(sites, client, f"device{client}")

    def after(self, client, message, reply):
        """May change the reply."""

    def get_node_ids(self):
        return [FIRST_NODE_ID + client for client in sorted(self.online)]

    def get_nodes(self):
        return [
            NodeInfo(node_id=node, last_activated_at=str(self.starts[at]), name=self.key_names[at])
            for node, at in zip(self.get_node_ids(), sorted(self.online), strict=True)
        ]

    def push_messages(self, messages):
        keys = []
        for message in messages:
            node = message.metadata.dst_node_id
            client = node - FIRST_NODE_ID
            keys.append(assign_id(message))
            self.asked.append((client, message))
            lost = self.before(self, client, message)
            with chdir(f"device{client}"):
                reply = handle(message, Context(1, node, self.configs[client], RecordDict(), {}))
            self.after(client, message, reply)
            self._replies |= {} if lost else {keys[-1]: reply}
        return keys

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def requests_in(message):
    """The typed requests of a batch, and none of any other message."""
    is_batch = message.metadata.message_type == Batch.kind
    return list(map(read_client_request, unpack_requests(message)[1])) if is_batch else []


def kinds(message):
    return [request.kind for request in requests_in(message)]


def trains(message, server_round):
    return ("train", server_round) in [(r.kind, r.server_round) for r in requests_in(message)]


def steps_in(message):
    """The steps of masked sums in a batch, each with its sum's purpose and round."""
    is_batch = message.metadata.message_type == Batch.kind
    return (
        [step for each in unpack_requests(message)[1] if (step := step_of(each))]
        if is_batch
        else []
    )


def carries_weights(message):
    return any(key.startswith(WEIGHTS) for key in message.content)


def write_weights(file, seed=99):
    """Save a LeNet-5 that no run's seed would draw, and return the override that names it."""
    model = build_model(ModelSettings(name="lenet5"), (24, 24, 1), ("a", "b"), seed)
    torch.save(model.starting_weights(), file)
    return f"model.pretrained={file}"


def deploy(fleet, *overrides):
    serve(fleet, create_run(compose_settings([*ON_DEVICES, *overrides])).folder)
    return Path("run")


def records_of(folder):
    return without_costs(metrics(folder))


def model_on(client):
    return Path(f"device{client}/runs/latest/models/client-{client}.safetensors")
