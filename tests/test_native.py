"""The C kernels of `train.native`, held against torch in float64."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from fedweave.models import native
from fedweave.models.kernels import NativeStage, speed_up
from tests.support.runs import outcome, run


def stages(channels, filters, side, **changes):
    """The plain layers in float64, and the same as `train.native` has them."""
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(channels, filters, side), "pool": nn.MaxPool2d(2)} | changes
    plain = nn.Sequential(*layers.values(), nn.ReLU())
    fast = copy.deepcopy(plain)
    speed_up(fast, native=True)
    return plain.double(), fast


def output_and_gradients(stage, maps):
    maps = maps.to(stage[0].weight.dtype, copy=True).requires_grad_()
    output = stage(maps)
    slopes = torch.arange(output.numel()).view(output.shape).sin()
    return [output, *torch.autograd.grad(output, [maps, *stage.parameters()], slopes.to(output))]


def assert_same(plain, fast, maps):
    pairs = zip(*(output_and_gradients(stage, maps) for stage in (fast, plain)), strict=True)
    for found, exact in pairs:
        assert_close(found, exact.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("channels", "height", "width", "filters", "side"),
    [(3, 32, 32, 6, 5), (6, 14, 14, 16, 5), (1, 9, 12, 1, 3), (2, 7, 6, 5, 5), (32, 6, 8, 7, 2)],
)
def test_outputs_and_gradients_equal_torchs(channels, height, width, filters, side, caplog):
    plain, fast = stages(channels, filters, side)
    for count in (1, 8, 13):
        maps = torch.randn(count, channels, height, width)
        assert fast(maps).grad_fn.name() == "ConvPoolReluBackward", caplog.text
        assert_same(plain, fast, maps)
        assert_same(plain, fast, maps.contiguous(memory_format=torch.channels_last))


def test_among_equal_windows_the_first_gets_the_gradient():
    assert_same(*stages(1, 6, 5), torch.ones(3, 1, 12, 12))


def test_a_nan_spreads_as_in_torch_and_stays_in_its_image():
    plain, fast = stages(1, 6, 5)
    maps = torch.randn(3, 1, 12, 12)
    maps[1, 0, 5, 7] = torch.nan
    expected = plain(maps.double()).float()
    assert 0 < expected.isnan().sum() < expected[1].numel()
    assert_close(fast(maps), expected, equal_nan=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"conv": nn.Conv2d(1, 6, 5, padding=1)},
        {"conv": nn.Conv2d(1, 6, 5, stride=2)},
        {"conv": nn.Conv2d(1, 6, (5, 3))},
        {"conv": nn.Conv2d(1, 6, 5, bias=False)},
        {"pool": nn.MaxPool2d(3, 2)},
        {"pool": nn.MaxPool2d(2, ceil_mode=True)},
    ],
)
def test_other_layers_are_left_to_torch(changes):
    plain, fast = stages(1, 6, 5, **changes)
    assert not isinstance(fast[0], NativeStage)
    assert_same(plain, fast, torch.randn(2, 1, 13, 13))


@pytest.mark.parametrize("shape", [(2, 3, 12, 12), (2, 1, 5, 12)])
def test_maps_of_a_wrong_shape_get_torchs_error(shape):
    with pytest.raises(RuntimeError, match=r"channels|too small"):
        stages(1, 6, 5)[1](torch.randn(shape))


def test_without_a_compiler_it_warns_once_and_torch_does_the_work(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    plain, fast = stages(1, 2, 3)
    for side in (17, 18):  # sizes that no other test has compiled
        assert_same(plain, fast, torch.randn(2, 1, side, side))
    assert caplog.text.count("no-such-compiler is missing") == 1
    native._compile.cache_clear()


def test_a_run_stays_close_to_torchs_and_has_the_same_bits_on_workers():
    plain, fast = run("plain"), run("fast", "train.native=true")
    ours, theirs = (load_file(folder / "models/client-0.safetensors") for folder in (fast, plain))
    assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert outcome(fast)[0] != outcome(plain)[0]
    assert outcome(fast) == outcome(run("workers", "train.native=true", "engine.workers=2"))
