"""The C kernels of LeNet-5 and the 4-layer CNN, held against torch in float64."""

import copy
import os
import platform
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fedweave.client_app.runtime import make_learner
from fedweave.core.settings.inputs import ModelSettings
from fedweave.models.kernels import chain, compiler
from fedweave.models.kernels.head import CrossEntropy
from fedweave.models.kernels.swap import speed_up
from fedweave.models.model import build_model
from fedweave.strategies import ClientData, Recipe
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.losses import SoftmaxLoss
from fedweave.training.optimizers import pull_towards
from tests.support.kernels import higher_derivatives, run_under_sanitizers
from tests.support.learning import random_examples


def both_ways(*layers):
    """The plain layers in float64, and the same as `train.native` has them."""
    plain = nn.Sequential(*layers)
    fast = speed_up(copy.deepcopy(plain), native=True)
    return plain.double(), fast


def stages(channels, filters, side, **changes):
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(channels, filters, side), "pool": nn.MaxPool2d(2)} | changes
    return both_ways(*layers.values(), nn.ReLU())


def small_cnn(name="lenet5", shape=(32, 32, 3)):
    body = build_model(ModelSettings(name=name), shape, tuple("abc"), 0).network.body
    return both_ways(*body)


def output_and_gradients(layers, maps):
    maps = maps.to(next(layers.parameters()).dtype, copy=True).requires_grad_()
    output = layers(maps)
    grads = torch.arange(output.numel()).view(output.shape).sin()
    return [output, *torch.autograd.grad(output, [maps, *layers.parameters()], grads.to(output))]


def assert_same(plain, fast, maps, in_c=True):
    ours, theirs = (output_and_gradients(layers, maps) for layers in (fast, plain))
    assert (ours[0].grad_fn.name() == "CFunctionBackward") == in_c
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.fixture
def compiled_afresh():
    caches = compiler.library_of, chain._compiled
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


SIZES = ("CHANNELS", "HEIGHT", "WIDTH", "FILTERS", "SIDE")
SHAPES = [
    (1, 9, 41, 1, 3),
    (2, 7, 6, 5, 5),
    (32, 6, 8, 7, 2),
    (1, 2, 2, 4, 1),
    (3, 7, 17, 32, 3),
]


@pytest.mark.parametrize(("channels", "height", "width", "filters", "side"), SHAPES)
def test_a_stages_outputs_and_gradients_equal_torchs(channels, height, width, filters, side):
    plain, fast = stages(channels, filters, side)
    for count in (1, 3):
        maps = torch.randn(count, channels, height, width)
        assert_same(plain, fast, maps)
        assert_same(plain, fast, maps.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize(("name", "shape"), [("lenet5", (32, 32, 3)), ("cnn4", (16, 20, 3))])
def test_a_bodys_outputs_and_gradients_equal_torchs_for_every_size_of_batch(name, shape):
    plain, fast = small_cnn(name, shape)
    torch.manual_seed(0)
    for count in (*range(1, 11), 64):
        assert_same(plain, fast, torch.randn(count, shape[2], *shape[:2]))


def odd_sizes():
    torch.manual_seed(0)
    stage = nn.Conv2d(1, 3, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()
    return *both_ways(*stage, nn.Linear(45, 19), nn.ReLU()), torch.randn(7, 1, 8, 13)


def test_sizes_that_fill_no_tile_equal_torch():
    assert_same(*odd_sizes())


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
@pytest.mark.parametrize("flag", ["-march=x86-64", "-mno-avx512f"])
def test_narrower_vectors_equal_torch(flag, monkeypatch, compiled_afresh):
    Path("narrow-cc").write_text(f'#!/bin/sh\nexec cc "$@" {flag}\n')
    Path("narrow-cc").chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(Path("narrow-cc").absolute()))
    assert_same(*odd_sizes())
    assert_same(*stages(3, 16, 3), torch.randn(2, 3, 7, 13))


STAGE = """
int main(void) {
    for (long n = 1; n <= 5; n++) {
        float *maps = filled(n * INPUTS), *kernels = filled(FILTERS * TAPS);
        float *biases = filled(FILTERS), *pooled = filled(n * OUTPUTS);
        int32_t *argmax = (int32_t *)filled(n * OUTPUTS);
        if (forward(n, maps, kernels, biases, pooled, argmax)) return 1;
        for (int wanted = 0; wanted < 2; wanted++)
            if (backward(n, maps, kernels, argmax, pooled, wanted ? filled(n * INPUTS) : NULL,
                         filled(FILTERS * TAPS), filled(FILTERS))) return 1;
    }
}
"""


DENSE = """
int main(void) {
    for (long n = 1; n <= 8; n++) {
        float *features = filled(n * INPUTS), *weights = filled(OUTPUTS * INPUTS);
        float *outputs = filled(n * OUTPUTS), *kept = filled(n * OUTPUTS);
        forward(n, features, weights, filled(OUTPUTS), outputs, kept);
        if (backward(n, features, weights, kept, outputs, filled(n * INPUTS),
                     filled(OUTPUTS * INPUTS), filled(OUTPUTS))) return 1;
    }
}
"""


@pytest.mark.parametrize(("shape", "flat"), [*zip(SHAPES, (0, 1, 0, 0, 1), strict=True)])
def test_a_stage_stays_within_its_buffers_under_the_sanitizers(shape, flat):
    run_under_sanitizers("stage", STAGE, **dict(zip(SIZES, shape, strict=True)), FLAT=flat)


@pytest.mark.parametrize(("inputs", "outputs"), [(160, 32), (17, 19)])
def test_a_dense_layer_stays_within_its_buffers_under_the_sanitizers(inputs, outputs):
    run_under_sanitizers("dense", DENSE, INPUTS=inputs, OUTPUTS=outputs)


@pytest.mark.parametrize("filters", [6, 32])
def test_among_equal_windows_the_first_gets_the_gradient(filters):
    assert_same(*stages(1, filters, 5), torch.ones(3, 1, 12, 12))


def test_lanes_of_filters_give_the_bits_of_lanes_of_images():
    many, few = (stages(1, filters, 5)[1] for filters in (32, 6))
    few.load_state_dict({name: value[:6] for name, value in many.state_dict().items()})
    maps = torch.randn(3, 1, 12, 12)
    assert torch.equal(many(maps)[:, :6], few(maps))


@pytest.mark.parametrize("filters", [6, 32])
def test_a_nan_spreads_as_in_torch_and_stays_in_its_image(filters):
    plain, fast = stages(1, filters, 5)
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
    assert not isinstance(fast, chain.NativeChain)
    assert_same(plain, fast, torch.randn(2, 1, 13, 13), in_c=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[2].register_forward_hook(lambda _, __, maps: 2 * maps),
        lambda layers: layers[7].register_forward_pre_hook(lambda _, given: -given[0]),
        lambda layers: layers[3].register_full_backward_hook(lambda _, own, __: (3 * own[0],)),
        lambda layers: layers.add_module("8", nn.Tanh()),
        lambda layers: setattr(layers[8], "forward", torch.sin),
    ],
)
def test_a_layer_that_is_hooked_or_replaced_later_is_called(change):
    plain, fast = small_cnn()
    maps = torch.randn(2, 3, 32, 32, generator=torch.manual_seed(0))
    assert_same(plain, fast, maps)
    change(plain), change(fast)
    assert_same(plain, fast, maps, in_c=False)


def test_a_copy_and_a_functional_call_compute_with_their_own_weights():
    plain, fast = small_cnn()
    maps = torch.randn(2, 3, 32, 32)
    before, twin = fast(maps), copy.deepcopy(fast)
    doubled = {name: 2 * value for name, value in fast.state_dict().items()}
    twin.load_state_dict(doubled), plain.load_state_dict(doubled)
    expected = plain(maps.double()).float()
    assert_close(twin(maps), expected)
    assert_close(torch.func.functional_call(fast, doubled, maps), expected)
    assert torch.equal(fast(maps), before)


def test_a_loss_may_change_the_features_in_place():
    _, fast = small_cnn()
    maps = torch.randn(2, 3, 32, 32)
    losses = fast(maps).neg_().sum(), fast(maps).neg().sum()
    assert_close(*(torch.autograd.grad(loss, [*fast.parameters()]) for loss in losses))


@pytest.mark.parametrize("shape", [(2, 3, 12, 12), (2, 1, 5, 12)])
def test_maps_of_a_wrong_shape_get_torchs_error(shape):
    with pytest.raises(RuntimeError, match=r"channels|too small"):
        stages(1, 6, 5)[1](torch.randn(shape))


def test_without_a_compiler_it_warns_once_and_torch_does_the_work(
    monkeypatch, caplog, compiled_afresh
):
    monkeypatch.setenv("CC", "no-such-compiler")
    plain, fast = stages(1, 2, 3)
    for side in (17, 18):
        assert_same(plain, fast, torch.randn(2, 1, side, side), in_c=False)
    assert caplog.text.count("no-such-compiler is missing") == 1


def begun(name, shape, **recipe):
    model = build_model(ModelSettings(name=name), shape, tuple("abc"), 0)
    recipe = Recipe(native=True, batch_size=10, weight_decay=0.01, **recipe)
    learner = make_learner(model, recipe, FedAvgClient(), torch.device("cpu"))
    learner.begin(ClientData(*[random_examples(21, shape)] * 3), 0, 0, 1, "train")
    return learner


@pytest.mark.parametrize(
    ("name", "shape", "most"), [("lenet5", (32, 32, 3), None), ("cnn4", (16, 20, 3), 0.1)]
)
def test_a_step_without_autograd_equals_one_with_it(name, shape, most, monkeypatch):
    by_autograd, without = (begun(name, shape, max_grad_norm=most) for _ in range(2))
    correction = pull_towards(without.initial, 0.5)
    by_autograd.fit(by_autograd.cross_entropy, correction=correction)
    monkeypatch.delattr(torch.Tensor, "backward")
    without.fit(correction=correction)
    found = (each.weights() | {"loss": each.mean_loss} for each in (by_autograd, without))
    assert_close(*found)


@pytest.mark.parametrize(("rate", "penalty"), [(0, 0), (0.5, 0), (0, 2), (0.3, 2)])
def test_a_softmax_loss_without_autograd_equals_its_formula(rate, penalty, monkeypatch):
    offset, learner = torch.tensor([-3, 0.5, 1]), begun("lenet5", (32, 32, 3))

    def formula(images, labels):
        features = learner.network.body(images)
        scores = learner.network.head(functional.dropout(features, rate)) + offset
        return functional.cross_entropy(scores, labels) + penalty * features.mean(0).square().sum()

    learner.fit(formula)
    expected = learner.weights() | {"loss": learner.mean_loss}
    monkeypatch.delattr(torch.Tensor, "backward")
    learner = begun("lenet5", (32, 32, 3))
    learner.fit(SoftmaxLoss(learner.network, offset, rate, penalty))
    assert_close(learner.weights() | {"loss": learner.mean_loss}, expected)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_step_that_is_kept_gives_the_bits_of_a_new_one(optimizer):
    def trained(learner, offset, correction=None, moves=False, **changes):
        learner.begin(learner.data, 0, 0, 1, "train")
        for each in learner.network.parameters() if moves else ():
            each.data = each.data.clone()
        prior = learner.in_place("prior", torch.tensor([offset, 0.0, 0.0]))
        learner.fit(SoftmaxLoss(learner.network, prior), correction=correction, **changes)
        return learner.weights() | {"loss": learner.mean_loss}

    used = begun("lenet5", (32, 32, 3), optimizer=optimizer)
    pull = pull_towards(used.initial, 0.5)
    turns = [{}, {}, {"moves": True}, {"correction": pull}, {}, {"momentum": 0.5}]
    for offset, turn in enumerate(turns):
        fresh = begun("lenet5", (32, 32, 3), optimizer=optimizer)
        assert_close(trained(used, offset, **turn), trained(fresh, offset, **turn), rtol=0, atol=0)


def test_a_label_that_is_no_class_is_refused():
    learner = begun("lenet5", (32, 32, 3))
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        learner.fit(examples=random_examples(8, (32, 32, 3), classes=4))


@pytest.mark.parametrize("size", [1, 300])  # at which the exponentials would overflow
def test_the_heads_loss_and_gradients_equal_torchs(size):
    torch.manual_seed(0)
    operands = size * torch.randn(7, 84), torch.randn(3, 84), torch.randn(3)
    labels, total = torch.arange(7) % 3, torch.ones(())
    head = CrossEntropy.of((7, 84), *operands[1:])
    grad_features = head(operands[0], labels, total)
    exact = [each.double().requires_grad_() for each in operands]
    loss = functional.cross_entropy(functional.linear(*exact), labels)
    expected = [1 + 7 * loss, *torch.autograd.grad(loss, exact)]
    found = [total, grad_features, *head.gradients]
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


HEAD = """
int main(void) {
    return 2 - cross_entropy(2, filled(2 * FEATURES), (int64_t[]){0, 2}, filled(1), filled(3),
                             filled(3 * FEATURES), filled(3), filled(3), filled(2 * FEATURES),
                             filled(3 * FEATURES), filled(3));
}
"""


def test_the_head_stays_within_its_buffers_under_the_sanitizers():
    run_under_sanitizers("head", HEAD, FEATURES=19, CLASSES=3)


@pytest.mark.parametrize(
    "register",
    [
        lambda network: network.register_forward_hook,
        lambda network: network.body.register_forward_pre_hook,
        lambda network: network.body.pool1.register_forward_hook,
        lambda network: network.head.register_forward_hook,
        lambda network: network.body.fc1.weight.register_hook,
    ],
)
def test_a_users_hook_is_called_in_every_step(register):
    learner, calls = begun("lenet5", (32, 32, 3)), []
    register(learner.network)(lambda *_: calls.append(1))
    assert learner.fit() == len(calls) == 6


def test_second_derivatives_and_torch_func_work_as_on_the_plain_layers():
    plain, fast, maps = odd_sizes()
    assert_close(higher_derivatives(fast, maps), higher_derivatives(plain.float(), maps))
