"""Fire modules, stems and BatchNorm in C, held against torch in float64."""

import copy
import gc
import os
import platform
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock
from torchvision.models.squeezenet import Fire

from fedweave.models.kernels import compiler
from fedweave.models.kernels.folding import fold
from fedweave.models.kernels.pooling import NativePool
from fedweave.models.kernels.swap import speed_up
from tests.kernels.test_layers import assert_near, in_c
from tests.support.kernels import higher_derivatives, run_under_sanitizers


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def fire(size=(3, 3), folds=False):
    module = Fire(32, 48, 16, 16)
    if folds:
        fold(module, torch.zeros(1, 32, *size))
    return module.train()


def pooled_fire(padding=0):
    return nn.Sequential(fire(), nn.MaxPool2d(3, 2, padding, ceil_mode=True))


def row_of_fires():
    return pooled_fire().insert(0, Fire(32, 16, 16, 16)).append(fire((2, 2), folds=True))


def stem():
    return nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True))


def block(stride=1):
    down = nn.Sequential(nn.Conv2d(32, 32, 1, 2, bias=False), nn.BatchNorm2d(32))
    module = BasicBlock(32, 32, stride, down if stride == 2 else None)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias)
    return module


FUSED = {
    "fire": (fire, (5, 32, 3, 3)),
    "row": (row_of_fires, (5, 32, 4, 4)),
    "stem": (stem, (5, 3, 9, 9)),
    "block": (block, (5, 32, 3, 3)),
}
each_kind = pytest.mark.parametrize(("make", "shape"), FUSED.values(), ids=FUSED)


def results(module, maps, then=lambda output: output):
    """The output, all gradients, and the running statistics. Images get no gradient."""
    maps = maps.clone().requires_grad_(maps.shape[1] > 3)
    output = then(module(maps))
    grads = torch.arange(output.numel()).view(output.shape).sin().to(output)
    trained = [each for each in (maps, *module.parameters()) if each.requires_grad]
    statistics = [
        each for name, each in module.named_buffers() if "running" in name or "num" in name
    ]
    return [output, *torch.autograd.grad(output, trained, grads), *statistics]


def assert_fused_and_exact(plain, maps):
    found = results(in_c(plain), maps)
    assert found[0].grad_fn.name() == "CFunctionBackward"
    assert_near(found, results(plain.double(), maps.double()))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 1, 1), (5, 2, 2), (3, 1, 4), (13, 3, 3), (2, 7, 8)]
)
def test_a_fire_module_equals_torchs(shape, folds):
    count, *size = shape
    assert_fused_and_exact(fire(size, folds), torch.randn(count, 32, *size))


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("shape", [(1, 2, 2), (4, 3, 3), (9, 7, 7), (3, 8, 5)])
def test_a_fire_module_with_its_pooling_equals_torchs(shape, padding, monkeypatch):
    monkeypatch.delattr(NativePool, "_in_c")  # so that it cannot run alone
    assert_fused_and_exact(pooled_fire(padding), torch.randn(shape[0], 32, *shape[1:]))


def test_a_row_of_fire_modules_is_one_node_and_equals_torchs():
    plain, maps = row_of_fires(), torch.randn(7, 32, 5, 5)
    before = in_c(plain)(maps).grad_fn.next_functions
    assert [node.name() for node, _ in before if node] == ["torch::autograd::AccumulateGrad"] * 18
    assert_fused_and_exact(plain, maps)


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (2, 2)])
def test_averaging_equals_torchs(size):
    plain, maps = nn.AdaptiveAvgPool2d((1, 1)), torch.randn(3, 16, *size)
    assert_close(results(in_c(plain), maps), results(plain, maps), rtol=0, atol=0)


def test_a_folded_fire_module_leaves_the_pooling_to_its_layer():
    plain = nn.Sequential(fire((2, 2), folds=True), nn.MaxPool2d(3, 2, 1))
    assert_fused_and_exact(plain, torch.randn(5, 32, 2, 2))


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.7, 1])
def test_dropout_has_torchs_masks_and_leaves_its_random_stream(rate):
    maps = torch.randn(9, 32, 2, 3).contiguous(memory_format=torch.channels_last)
    found = []
    for layer in (in_c(nn.Dropout(rate)), nn.Dropout(rate)):
        torch.manual_seed(1)
        found.append([*results(layer, maps), layer.eval()(maps), torch.rand(1)])
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 3, 5, 5), (3, 3, 32, 32), (2, 3, 13, 30)])
def test_squeezenets_stem_equals_torchs(shape):
    assert_fused_and_exact(stem(), torch.randn(shape))


@pytest.mark.parametrize(("channels", "window"), [(3, (7, 2, 3)), (3, (3, 1, 1)), (1, (5, 3, 0))])
def test_a_stem_without_pooling_equals_torchs(channels, window):
    plain = nn.Conv2d(channels, 48, *window, bias=False)
    assert_fused_and_exact(plain, torch.randn(3, channels, 17, 12))


@pytest.mark.parametrize("shape", [(3, 16, 1, 1), (17, 48, 1, 1), (9, 32, 5, 7)])
def test_batchnorm_equals_torchs_far_from_a_mean_of_zero(shape):
    plain = nn.BatchNorm2d(shape[1], eps=0.3, momentum=0.25)
    nn.init.normal_(plain.weight)
    assert_fused_and_exact(plain, torch.randn(shape) + 50)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_residual_block_equals_torchs(stride):
    assert_fused_and_exact(block(stride), torch.randn(6, 32, 4, 5))


def test_batchnorm_on_running_statistics_leaves_them_alone():
    plain, maps = block(), torch.randn(5, 32, 3, 3)
    assert_near(results(in_c(plain).eval(), maps), results(plain.double().eval(), maps.double()))


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_other_kinds_of_batchnorm_are_left_to_torch(options):
    plain, maps = nn.BatchNorm2d(16, **options), torch.randn(4, 16, 2, 2)
    assert_close(results(in_c(plain), maps), results(plain, maps), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", range(6))
def test_a_frozen_tensor_changes_no_other_gradient(frozen):
    plain = fire()
    list(plain.parameters())[frozen].requires_grad_(False)
    assert_fused_and_exact(plain, torch.randn(5, 32, 3, 3))


@each_kind
def test_a_nan_gets_through_the_relus(make, shape):
    plain, maps = make(), torch.randn(shape)
    maps[0, 0, 0, 0] = torch.nan
    assert torch.equal(in_c(plain)(maps).isnan(), plain(maps).isnan())


@each_kind
def test_a_hook_on_any_layer_takes_effect(make, shape):
    maps = torch.randn(shape)
    for name in dict(make().named_modules()):
        if make is not stem or name == "0":  # the swap reorders its other two
            fast = in_c(plain := make())
            for module in (plain, fast):
                module.get_submodule(name).register_forward_hook(lambda _, __, maps: 1 - maps)
            assert_near(results(fast, maps), results(plain.double(), maps.double()))


@pytest.mark.parametrize(("make", "shape"), [FUSED["fire"], FUSED["row"], FUSED["stem"]])
def test_an_output_may_be_changed_in_place(make, shape):
    plain, maps = make(), torch.randn(shape)
    expected = results(copy.deepcopy(plain).double(), maps.double(), torch.neg)
    assert_near(results(in_c(plain), maps, torch.neg_), expected)


@pytest.mark.parametrize("folds", [False, True])
def test_higher_derivatives_of_a_stem_and_a_fire_module(folds):
    plain, images = stem().append(fire((2, 2), folds)), torch.randn(3, 3, 11, 11)
    found = higher_derivatives(in_c(plain), images)
    assert_near(found, higher_derivatives(plain.double(), images.double()))


@each_kind
def test_a_second_derivative_by_the_weights_updates_statistics_once(make, shape):
    def second(module, maps):
        weights = list(module.parameters())
        first = torch.autograd.grad(module(maps).sin().mean(), weights, create_graph=True)
        total = sum(grads.square().sum() for grads in first)
        return [*torch.autograd.grad(total, weights), *module.buffers()]

    plain, maps = make(), torch.randn(shape)
    assert_near(second(in_c(plain), maps), second(plain.double(), maps.double()))


@each_kind
def test_a_retained_graph_gives_the_same_gradients_again(make, shape):
    fast = in_c(make())
    loss, weights = fast(torch.randn(shape)).square().sum(), list(fast.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    assert_close(torch.autograd.grad(loss, weights), first, rtol=0, atol=0)


@each_kind
def test_an_unused_output_is_freed_without_the_collector(make, shape):
    fast = in_c(make())
    gc.disable()
    try:
        storage = weakref.ref(fast(torch.randn(shape)).untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


@each_kind
def test_a_weight_of_a_wrong_shape_gets_torchs_error(make, shape):
    fast = in_c(make())
    for name, tensor in fast.named_parameters():
        for cut in (tensor[:3], tensor[:, :2]) if tensor.dim() == 4 else (tensor[:3],):
            with pytest.raises(RuntimeError):
                torch.func.functional_call(fast, {name: cut}, torch.randn(shape))


def test_a_swap_keeps_a_layer_in_evaluation_mode():
    maps = torch.randn(2, 16, 2, 2)
    assert torch.equal(in_c(nn.Sequential(nn.Dropout()).eval())(maps), maps)


@pytest.mark.skipif(not compiler.has_bf16(), reason="needs AVX-512 BF16")
@each_kind
def test_bf16_changes_the_outputs_a_little(make, shape):
    plain, maps = make(), torch.randn(shape)
    found = speed_up(copy.deepcopy(plain), native=True, bf16=True)(maps)
    assert found.grad_fn.name() == "CFunctionBackward"
    assert 1e-4 < (found - plain(maps)).norm() / found.norm() < 1e-2


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
def test_narrower_vectors_give_the_same_results(monkeypatch):
    plain = stem().extend(row_of_fires()).append(nn.BatchNorm2d(32, eps=1))
    fast, images = in_c(plain), torch.randn(5, 3, 23, 23)
    copy.deepcopy(fast)(images)  # plans the products, so that they are not compiled again
    Path("sse-cc").write_text('#!/bin/sh\nexec cc "$@" -march=x86-64\n')
    Path("sse-cc").chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(Path("sse-cc").absolute()))
    compiler.library_of.cache_clear()
    try:
        found = results(fast, images)
    finally:
        compiler.library_of.cache_clear()
    assert_near(found, results(plain.double(), images.double()))


# It stands in for a product, and touches the last float of each operand.
TOUCHING = """
static int touch(const void *sizes, const void *terms, long count, const float *left,
                 const float *right, float *result) {
    const long *floats = sizes;
    result[floats[2] - 1] = left[floats[0] - 1] + right[floats[1] - 1];
    return 0;
}
#define PRODUCT(...) {touch, (long[]){__VA_ARGS__}, 0, 0}
#define CONV(inputs, kernels, outputs) \\
    {PRODUCT(outputs, kernels, inputs), PRODUCT(outputs, inputs, kernels), \\
     PRODUCT(inputs, kernels, outputs)}
"""
FIRE = """
#define PARAMETERS {filled(1536), filled(48), filled(768), filled(16), filled(6912), filled(16)}
#define PLAN(n, kept, ...) \\
    {n, 48, 16, 48 * n + kept, __VA_ARGS__, CONV(32 * n, 1536, 48 * n), \\
     CONV(48 * n, 768, 32 * n - 16), CONV(48 * n, 6912, 32 * n - 16)}

int main(void) {
    for (long count = 1; count <= 6; count += 5)
        for (long side = 2; side <= 8; side += 3)
            for (long padding = 0; padding < 2; padding++)
                for (long modules = 1; modules <= 3; modules++) {
                    const long rows = (side + padding) / 2;
                    const long n = count * side * side, m = count * rows * rows;
                    Plan plans[] = {PLAN(n, 32 * n, {0}),
                                    PLAN(n, 64 * m, {count, 32, side, side, rows, rows, padding}),
                                    PLAN(m, 32 * m, {0})};
                    Parameters in[] = {PARAMETERS, PARAMETERS, PARAMETERS};
                    long kept = 0;
                    for (long at = 0; at < modules; at++) kept += plans[at].kept;
                    float *store = filled(kept), *outputs = filled(32 * (modules > 1 ? m : n));
                    run_all(modules, plans, in, filled(32 * n), store, outputs);
                    differentiate_all(modules, plans, in, filled(32 * n), store, outputs, in,
                                      count > 1 ? filled(32 * n) : 0);
                }
}
"""
STEM = """
int main(void) {
    for (long side = 3; side <= 7; side += 2)
        for (long size = 11; size <= 14; size++)
            for (long padding = 0; padding <= 3; padding += 3) {
                const long rows = (size + 2 * padding - side) / 2 + 1, patch = 3 * side * side;
                const long pixels = rows * rows, images = 6 * size * size;
                const long step = (patch + 31) / 32 * 32, maps = 32 * pixels;
                Plan plan = {3, size, size, side, 2, padding, 16, rows, rows, step,
                             PRODUCT(pixels * step, patch * 16, pixels * 16),
                             PRODUCT(pixels * step, pixels * 16, patch * 16)};
                convolve(&plan, 0, 2, filled(images), filled(patch * 16), 0, filled(maps), 0);
                differentiate(&plan, 2, filled(images), filled(maps), filled(patch * 16));
                Shape pool = {1, 16, rows, rows, rows / 2, rows / 2, 0};
                const long outputs = 32 * pool.rows * pool.columns;
                int32_t *argmax = (int32_t *)filled(outputs);
                convolve(&plan, &pool, 2, filled(images), filled(patch * 16), filled(16),
                         filled(outputs), argmax);
                differentiate_pooled(&plan, &pool, 2, filled(images), filled(outputs), argmax,
                                     filled(outputs), filled(step * 16), filled(16));
            }
}
"""
NORM = """
int main(void) {
    for (long n = 2; n <= 34; n += 8)
        for (int relu = 0; relu < 2; relu++)
            for (int adds = 0; adds < 2; adds++) {
                int64_t batches = 0;
                forward(n, 32, relu, &(Settings){0.1f, 1e-5f}, filled(32 * n), filled(32),
                        filled(32), adds ? filled(32 * n) : 0, filled(32), filled(32), &batches,
                        filled(64), filled(32 * n));
                backward(n, 32, filled(32 * n), filled(32), filled(64), relu ? filled(32 * n) : 0,
                         filled(32 * n), filled(32 * n), filled(32), filled(32),
                         adds ? filled(32 * n) : 0);
            }
}
"""


@pytest.mark.parametrize(
    ("name", "main"), [("fire", FIRE), ("stem", STEM), ("norm", NORM)], ids=["fire", "stem", "norm"]
)
def test_the_kernels_stay_within_their_buffers_under_the_sanitizers(name, main):
    run_under_sanitizers(name, TOUCHING + main)


def test_a_layer_whose_forward_was_replaced_is_called_and_not_fused():
    block = speed_up(BasicBlock(16, 16), native=True)
    block.relu.forward = torch.zeros_like
    assert not block(torch.ones(8, 16, 4, 4)).any()
