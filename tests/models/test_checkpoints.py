"""Checkpoints load as training scripts save them, and none of their code runs."""

import argparse
import collections
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from fedweave.errors import UsageError
from tests.support import odd_networks
from tests.support.networks import build_anew


def trained(seed, kind=odd_networks.Plain, **arguments):
    torch.default_generator.manual_seed(seed)
    network = kind(3, **arguments)
    network(torch.randn(4, 1, 6, 6))
    return network


NETWORK = trained(1)
WEIGHTS, AVERAGE = dict(NETWORK.state_dict()), dict(trained(2).state_dict())
OPTIMIZER = {"state": {0: {"momentum_buffer": torch.ones(8, 1, 3, 3)}}, "param_groups": [{"lr": 1}]}


class AttributeDict(dict):
    pass


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


class Holder(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.net = odd_networks.Plain(num_classes)

    def forward(self, images):
        return self.net(images)


def under(prefix, weights=WEIGHTS):
    return {prefix + name: tensor for name, tensor in weights.items()}


def load(source="saved", name=f"{odd_networks.__name__}.Plain", **settings):
    return build_anew(name, (6, 6, 1), tuple("abc"), pretrained=source, **settings)


def assert_holds(model, weights=WEIGHTS):
    assert_close(model.stock_weights({}), weights, rtol=0, atol=0)


OBJECTS = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "hyper_parameters": AttributeDict(lr=0.1),
    "best": np.float64(0.9),
    "history": collections.defaultdict(list, loss=[np.ones(2)]),
    "seen": {1, 2},
    "optimizer": OPTIMIZER,
}
CHECKPOINTS = {
    "beside objects": {"state_dict": WEIGHTS} | OBJECTS,
    "under an unusual key": {"net_G": WEIGHTS, "epoch": torch.tensor(3)},
    "nested": {"state": {"models": [WEIGHTS]}},
    "in a tuple": (WEIGHTS, OPTIMIZER, 3),
    "among plain values": WEIGHTS | {"epoch": 3},
    "with a loss": {"state_dict": under("model.") | {"criterion.weight": torch.ones(3)}},
    "wrapped twice": {"model": under("_orig_mod.module.")},
    "wrapped inside": {name.replace(".", ".module."): t for name, t in WEIGHTS.items()},
    "part by part": {name: layer.state_dict() for name, layer in NETWORK.named_children()},
    "as parameters": NETWORK.state_dict(keep_vars=True),
    "a whole network": NETWORK,
    "a whole network in DataParallel": {"model": nn.DataParallel(NETWORK), "epoch": 3},
    "twice the same": {"last": WEIGHTS, "best": dict(WEIGHTS)},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_the_weights_are_found(form):
    torch.save(CHECKPOINTS[form], "saved")
    model = load()
    assert_holds(model)
    assert not model.notes


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}]
)
def test_every_format_is_read_without_running_its_code(options):
    torch.save({"model": WEIGHTS, "callback": MakesAFolder()} | OBJECTS, "saved", **options)
    assert_holds(load())
    assert not Path("it ran").exists()


def test_a_safetensors_file_may_have_a_prefix_and_half_precision():
    halves = {name: t.half() if t.is_floating_point() else t for name, t in WEIGHTS.items()}
    save_file(under("base_model.model.", halves), "saved")
    assert_holds(load(), {name: halves[name].to(t.dtype) for name, t in WEIGHTS.items()})


def test_a_network_may_hold_the_checkpoints_in_an_attribute():
    torch.save(WEIGHTS, "saved")
    assert_holds(load(name=f"{__name__}.Holder"), under("net."))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_weight_norm_loads_from_its_older_names():
    older = trained(1, odd_networks.Reparametrized, how="older weight norm").eval()
    torch.save(older.state_dict(), "saved")
    model = load(name=f"{odd_networks.__name__}.Reparametrized", args={"how": "weight norm"})
    images = torch.randn(2, 1, 6, 6)
    assert_close(model.network.eval()(images), older(images))


@pytest.mark.parametrize(
    ("content", "other"),
    [
        ({"state_dict_ema": AVERAGE, "state_dict": WEIGHTS}, "state_dict_ema"),
        ({"state_dict": under("ema.module.", AVERAGE) | under("net.")}, "state_dict.ema"),
        (
            {"teacher": under("backbone.", AVERAGE), "student": under("backbone.")},
            "teacher.backbone",
        ),
    ],
)
def test_the_trained_weights_go_before_their_average_and_the_advice_gives_that(content, other):
    torch.save(content, "saved")
    model = load()
    assert_holds(model)
    assert model.notes[0].endswith(f"set model.pretrained=saved:{other}.")
    assert_holds(load(f"saved:{other}"), AVERAGE)


def test_between_equals_the_user_chooses():
    torch.save({"first": WEIGHTS, "second": AVERAGE}, "saved")
    with pytest.raises(UsageError, match="several networks that fit: first, second"):
        load()
    with pytest.raises(UsageError, match=r"no weights under third. Keys that fit: first, second"):
        load("saved:third")
    assert_holds(load("saved:second"), AVERAGE)


def test_what_lies_beside_a_backbone_is_named():
    body = {name: tensor for name, tensor in WEIGHTS.items() if not name.startswith("fc.")}
    torch.save(under("backbone.", body) | {"projector.weight": torch.ones(4, 8)}, "saved")
    model = load()
    assert torch.equal(model.initial["body.conv.weight"], WEIGHTS["conv.weight"])
    assert "such as projector.weight, were left out" in model.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OBJECTS, "does not fit .* it has no conv.weight"),
        ({"epoch": 3}, "does not hold a state dict"),
        (under("model.", WEIGHTS | {"norm.bias": torch.ones(2)}), r"norm.bias has shape \(2,\)"),
        (WEIGHTS | {"conv.bias": torch.full((8,), torch.nan)}, "NaN in conv.bias"),
    ],
)
def test_a_checkpoint_without_the_networks_weights_is_refused(content, message):
    torch.save(content, "saved")
    with pytest.raises(UsageError, match=message):
        load()


def test_a_truncated_checkpoint_is_refused():
    torch.save(WEIGHTS, "saved")
    os.truncate("saved", 2000)
    with pytest.raises(UsageError, match="or it is damaged"):
        load()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_not_opened():
    torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save("saved")
    with pytest.raises(UsageError, match="TorchScript program"):
        load()
