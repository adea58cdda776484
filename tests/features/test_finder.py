"""An image's features are those of the plain body, and their bits depend on nothing else."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedweave.client_app.features.finder import FeatureFinder
from fedweave.client_app.features.folding import folded_body
from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.datasets.partitions.groups import Transform
from fedweave.models.model import build_model
from fedweave.models.network import Network
from fedweave.training.threads import using_threads
from tests.support.learning import as_floats, learner_for, random_examples

SHAPE = (16, 16, 3)
IMAGES = random_examples(40, SHAPE)
OWN_NETWORK = """
import os
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layer, self.head = nn.Linear(768, 5), nn.Linear(5, num_classes)
        self.gain = float(os.environ.get("GAIN", 1))

    def forward(self, images):
        return self.head(self.gain * self.layer({}.flatten(1)))
"""


def frozen(name="lenet5", seed=0, **settings):
    return build_model(ModelSettings(name=name, tune="head", **settings), SHAPE, tuple("abc"), seed)


def found(model, examples=IMAGES, cache=Path("features"), **recipe):
    pixels = Examples.of(examples.images, examples.labels, model.mean, model.std)
    examples = replace(examples, scale=pixels.scale, shift=pixels.shift)
    data = ClientData(examples, examples.select(np.arange(0)), examples.select(np.arange(3)))
    learner = learner_for(model.network, examples, **recipe)
    return FeatureFinder(model, cache).with_features(data, learner)


@pytest.fixture
def own_network(monkeypatch):
    """Writes a user's network whose layer gets this expression, and builds it."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(inputs="images"):
        sys.modules.pop("own_body", None)
        Path("own_body.py").write_text(OWN_NETWORK.format(inputs))
        return frozen("own_body.Net")

    yield build
    sys.modules.pop("own_body", None)


def with_statistics(module):
    torch.default_generator.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight.data, layer.running_var):
                tensor.uniform_(0.5, 1.5)
            for tensor in (layer.bias.data, layer.running_mean):
                tensor.uniform_(-0.3, 0.3)
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_an_image_has_the_same_bits_whatever_it_is_computed_with(precision):
    model = frozen("resnet18")
    with_statistics(model.network.body)
    whole = found(model, cache=None, precision=precision)
    for rows in (np.random.default_rng(0).permutation(40)[:21], np.array([39])):
        some = replace(IMAGES, rows=torch.from_numpy(np.resize(rows, max(3, len(rows)))))
        again = found(model, some, cache=None, precision=precision).train.features
        assert torch.equal(again, whole.train.features[some.rows])
    plain = model.network.body(as_floats(IMAGES)[0])
    error = ((whole.train.features - plain).norm() / plain.norm()).item()
    assert 1e-4 < error < 3e-2 if precision == "bf16" else error < 1e-5
    torch.testing.assert_close(whole.test.features, plain[:3], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "inputs",
    [
        "(images + 1e-5 * images.mean(0))",
        "(images + 1e-5 * images.new_ones(len(images), 1, 1, 1).cumsum(0))",
        "(images + 1e-5 * images.clone().uniform_())",
    ],
    ids=["mates", "position", "chance"],
)
def test_a_body_that_minds_the_batch_gets_one_image_at_a_time(inputs, own_network):
    model, backwards = own_network(inputs), IMAGES.select(np.arange(39, -1, -1))
    first, second = (found(model, each, cache=None).train.features for each in (IMAGES, backwards))
    assert torch.equal(first, second.flip(0))


def test_batch_norm_is_folded_into_a_copy():
    network = frozen("resnet18").network
    with_statistics(network)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    folded = folded_body(network, as_floats(IMAGES)[0][:2])
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


class WithShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 3)

    def forward(self, images):
        maps = self.conv(images)
        return self.head((maps + self.norm(maps)).mean((2, 3)))


def test_a_convolution_that_also_feeds_a_shortcut_is_not_folded():
    network = with_statistics(Network(WithShortcut(), "head"))
    assert folded_body(network, as_floats(IMAGES)[0][:2]) is network.body


def test_images_are_found_by_content_and_not_by_row_or_label(computed):
    first = found(frozen()).train.features
    assert sum(computed) == 40
    moved = Examples.of(IMAGES.images.flip(0), IMAGES.labels * 0)
    moved.images[7, 0, 0, 0] ^= 1
    second = found(frozen(), moved).train.features.flip(0)
    assert sum(computed) == 41
    assert (first != second).any(dim=1).nonzero().tolist() == [[32]]


def on_two_threads():
    with using_threads(2):
        return found(frozen())


CHANGES = {
    "seeded weights": lambda: found(frozen(seed=1)),
    "normalization": lambda: found(frozen(mean=[0.4])),
    "size": lambda: found(frozen(size=17)),
    "transform": lambda: found(frozen(), replace(IMAGES, transform=Transform(1))),
    "precision": lambda: found(frozen(), precision="bf16"),
    "threads": on_two_threads,
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_settings_do_not_get_these_features(change, computed):
    found(frozen())
    CHANGES[change]()
    assert sum(computed) == 80


@pytest.mark.parametrize("name", ["version", "name_of", "_name_of_cpu"])
def test_another_library_or_machine_does_not_get_these_features(name, computed, monkeypatch):
    found(frozen())
    monkeypatch.setattr(f"fedweave.client_app.features.extractor.{name}", lambda *_: "other")
    found(frozen())
    assert sum(computed) == 80


def test_an_edited_network_is_not_mistaken_for_the_old(own_network, computed, monkeypatch):
    first = found(own_network()).train.features
    found(own_network())
    assert sum(computed) == 40
    found(own_network("images.clamp(max=9)"))  # which no noise shows
    assert sum(computed) == 80
    monkeypatch.setenv("GAIN", "2")  # which no file shows
    assert torch.equal(found(own_network()).train.features, 2 * first)


def test_a_network_without_a_source_file_is_not_cached(own_network):
    model = own_network()
    sys.modules["own_body"].__spec__ = None  # as in a notebook
    found(model)
    assert not Path("features").exists()
