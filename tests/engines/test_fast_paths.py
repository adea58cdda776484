"""What makes a run quick or small must not change what it computes."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from fedweave.core.settings.inputs import ModelSettings
from fedweave.engines.broadcasts import Sender
from fedweave.engines.local import LocalGrid
from fedweave.engines.pool import InProcess
from fedweave.federation import protocol
from fedweave.federation.transports.polling import poll
from fedweave.models.architectures import ARCHITECTURES
from fedweave.models.kernels.swap import speed_up
from fedweave.models.model import build_model
from fedweave.store.tensor_files import SAFETENSORS_TYPES, load_tensors, save_tensors
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.learning import learner_for, random_examples, tiny_network
from tests.support.runs import metrics, outcome, run


def outputs_and_gradients(network, images):
    torch.manual_seed(0)  # for dropout
    images = images.clone().requires_grad_()
    outputs = network.to(memory_format=torch.channels_last)(images)
    slopes = torch.autograd.grad(outputs.sin().sum(), [images, *network.parameters()])
    return [outputs, *slopes]


def worst_relative_error(found, exact):
    pairs = zip(found, exact, strict=True)
    return max(float(((ours - theirs).norm() / theirs.norm()).detach()) for ours, theirs in pairs)


FOR_IMAGES = [name for name, each in ARCHITECTURES.items() if "image" in each.takes]


@pytest.mark.parametrize("shape", [(24, 24, 1), (28, 28, 1), (32, 32, 3), (64, 48, 3)])
@pytest.mark.parametrize(
    ("name", "native"),
    [*((name, False) for name in FOR_IMAGES), ("squeezenet", True), ("resnet18", True)],
)
def test_a_network_with_the_quick_kernels_equals_the_plain_one(name, native, shape):
    model = build_model(ModelSettings(name=name), shape, tuple("abc"), seed=0)
    plain, fast = model.network.train(), copy.deepcopy(model.network.train())
    # Rounding can tip an input of a ReLU over zero, which then changes the gradients by far more.
    for network in (plain, fast) if name == "resnet18" else ():
        for block in [layer for layer in network.modules() if hasattr(layer, "relu")]:
            block.relu = nn.Softplus()
    speed_up(fast, native)
    assert list(fast.state_dict()) == list(plain.state_dict())
    images = torch.randn(24, len(model.mean), *shape[:2], generator=torch.manual_seed(1))
    found, expected = (outputs_and_gradients(network, images) for network in (fast, plain))
    assert worst_relative_error(found, expected) < 1e-3
    assert worst_relative_error(found[:1], expected[:1]) < 1e-4


@pytest.mark.exhaustive
def test_a_compiled_body_trains_like_the_plain_one():
    examples = random_examples(12)
    plain, compiled = (learner_for(tiny_network(), examples, compile=on) for on in (False, True))
    graphs = []
    plain.fit()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled.fit()
    assert graphs
    assert_close(compiled.weights(), plain.weights())


TENSORS = {
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "turned": torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    "flags": torch.tensor([True, False, True]),
}


def test_our_arrays_are_flowers_byte_for_byte():
    ours, theirs = (
        protocol.to_record(TENSORS),
        {n: Array(t.contiguous()) for n, t in TENSORS.items()},
    )
    assert dict(ours) == theirs
    assert ours.object_id == ArrayRecord(theirs).object_id
    assert_close(protocol.from_record(ours), TENSORS)


def test_an_array_in_column_order_is_read_rightly():
    values = np.arange(6.0).reshape(2, 3)
    record = ArrayRecord({"w": Array(np.asfortranarray(values))})
    assert protocol.from_record(record)["w"].tolist() == values.tolist()


def test_our_files_are_read_by_safetensors():
    tensors = TENSORS | {name: torch.ones(3).to(getattr(torch, name)) for name in SAFETENSORS_TYPES}
    save_tensors(Path("file"), tensors, {"note": "ü"})
    assert_close(load_file("file"), tensors, rtol=0, atol=0)


def test_a_worker_is_sent_a_broadcast_once_and_a_new_record_again():
    first, second = (protocol.to_record({"w": torch.full((1000,), value)}) for value in (1.0, 2.0))
    pipe, ends = io.BytesIO(), [0]
    sender, requests = Sender(pipe), [[first], [first], [second], [first, second]]
    for request in requests:
        sender.send(request)
        ends.append(pipe.tell())
    assert (np.diff(ends) // 4000).tolist() == [1, 0, 1, 2]
    pipe.seek(0)
    assert [pickle.load(pipe) for _ in requests] == requests


@pytest.mark.parametrize("strategy", ["fedapa", "scaffold", "fedpac", "pfedla"])
def test_uploads_that_wait_on_disk_give_the_same_bits(monkeypatch, strategy):
    in_memory = outcome(run("memory", f"strategy={strategy}"))
    monkeypatch.setattr("fedweave.federation.spill.BYTES_IN_MEMORY", 300_000)
    assert outcome(run("disk", f"strategy={strategy}")) == in_memory


@pytest.mark.parametrize("strategy", ["fedapa", "pfedla"])
def test_mixing_a_block_at_a_time_gives_the_same_weights(monkeypatch, strategy):
    at_once = np.load(run("at once", f"strategy={strategy}") / "mixing.npy")
    monkeypatch.setattr("fedweave.strategies.base.server.BLOCK_BYTES", 1)
    assert_close(np.load(run("blocks", f"strategy={strategy}") / "mixing.npy"), at_once)


def test_the_largest_clients_are_asked_first():
    sizes = []

    def note(request, reply):
        if is_training(request, server_round=1):
            sizes.append(reply.content["metrics"]["num-examples"])
        return reply

    run_on(TappedGrid(4, note), "run")
    assert sizes == sorted(set(sizes), reverse=True)
    assert len(sizes) == 4


class Polled(LocalGrid):
    """Goes the way of Flower's own grids, and never answers client 1 in round 2."""

    most_under_way = 0

    def send_and_receive(self, messages, *, timeout=None):
        return poll(self, iter(messages), timeout, room=200_000, pause=0)

    def push_messages(self, messages):
        if is_training(messages[0], client=1, server_round=2):
            return ["lost"]
        keys = super().push_messages(messages)
        if is_training(messages[0]):
            self.most_under_way = max(self.most_under_way, len(self._pending))
        return keys


def test_polling_keeps_few_requests_under_way_and_gives_up_at_the_deadline():
    grid = Polled(InProcess(), 4)
    folder = run_on(grid, "run", "deadline=0.2")
    assert grid.most_under_way == 2  # of 122 kB each
    assert [record.get("failures") for record in metrics(folder)] == [
        None,
        {"1": "no reply by the deadline"},
        None,
    ]


def test_changing_a_mapped_state_leaves_its_file_alone():
    save_tensors(Path("file"), {"w": torch.ones(1024), "odd": torch.ones(3)}, {})
    for tensor in load_tensors(Path("file"), lazily=True)[0].values():
        assert tensor.data_ptr() % 64 == 0
        tensor.zero_()
    assert [float(tensor.sum()) for tensor in load_tensors(Path("file"))[0].values()] == [3, 1024]
