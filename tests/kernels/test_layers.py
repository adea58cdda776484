"""The C kernels of ResNet18 and SqueezeNet, held against torch in float64."""

import copy
import os
import platform
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fedweave.models.kernels import compiler, convolution, products, swap, winograd
from fedweave.models.kernels.folding import FoldedConv, folded
from fedweave.models.kernels.small_maps import SmallMapConv
from fedweave.models.kernels.swap import speed_up
from tests.support.kernels import higher_derivatives, run_under_sanitizers
from tests.support.networks import build

WIDTHS = st.sampled_from([16, 32, 48, 112, 272])
SIDES = st.integers(1, 8)
needs_bf16 = pytest.mark.skipif(not compiler.has_bf16(), reason="needs a CPU with AVX-512 BF16")


def in_c(layer):
    return speed_up(copy.deepcopy(layer), native=True)


def output_and_gradients(layer, maps):
    maps = maps.clone().requires_grad_()
    output = layer(maps)
    grads = torch.arange(output.numel()).view(output.shape).sin().to(output)
    return [output, *torch.autograd.grad(output, [maps, *layer.parameters()], grads)]


def assert_near(found, exact):
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= 5e-5 * theirs.abs().max()


def assert_equals_float64(plain, maps):
    found = output_and_gradients(in_c(plain), maps)
    last = found[0].grad_fn if plain.bias is None else found[0].grad_fn.next_functions[0][0]
    assert last.name() == "CFunctionBackward"
    assert_near(found, output_and_gradients(copy.deepcopy(plain).double(), maps.double()))


@given(
    st.tuples(st.integers(1, 13), WIDTHS, SIDES, SIDES),
    WIDTHS,
    st.sampled_from([((1, 1), 0), ((3, 3), 1), ((3, 3), 0), ((2, 5), 2)]),
    st.integers(1, 2),
    st.booleans(),
)
def test_a_convolution_equals_torchs(shape, filters, form, stride, bias):
    torch.manual_seed(0)
    kernel, padding = form
    assume(all(side + 2 * padding >= taps for side, taps in zip(shape[2:], kernel, strict=True)))
    plain = nn.Conv2d(shape[1], filters, kernel, stride, padding, bias=bias)
    assert_equals_float64(plain, torch.randn(shape))


def rounded(tensor):
    return tensor.detach().bfloat16().double()


@needs_bf16
@given(
    st.tuples(st.integers(1, 19), WIDTHS, SIDES, SIDES),
    WIDTHS,
    st.sampled_from([1, 3]),
    st.integers(1, 2),
)
def test_a_convolution_in_bf16_is_the_exact_one_of_its_rounded_factors(
    shape, filters, taps, stride
):
    torch.manual_seed(0)
    plain = nn.Conv2d(shape[1], filters, taps, stride, taps // 2, bias=False)
    fast, maps = speed_up(copy.deepcopy(plain), True, bf16=True), torch.randn(shape)
    output = fast(maps.requires_grad_())
    grads = torch.randn_like(output)
    factors = [rounded(each).requires_grad_() for each in (maps, plain.weight)]
    exact = nn.functional.conv2d(*factors, None, stride, taps // 2)
    assert_near(
        [output, *torch.autograd.grad(output, [maps, fast.weight], grads)],
        [exact, *torch.autograd.grad(exact, factors, rounded(grads))],
    )


@needs_bf16
@pytest.mark.parametrize(
    ("side", "stride", "most"),
    [(8, 1, 0.013), (2, 1, 0.003), (12, 2, 0.0035)],
    ids=["winograd", "folded", "large maps"],
)
def test_bf16_rounds_a_little_in_training_and_not_in_scoring(side, stride, most):
    torch.manual_seed(0)
    plain = folded(nn.Conv2d(64, 48, 3, stride, 1, bias=False), (side, side))
    fast = speed_up(copy.deepcopy(plain), True, bf16=True)
    maps = torch.randn(25, 64, side, side)
    found = output_and_gradients(fast, maps)
    for ours, exact in zip(found, output_and_gradients(plain, maps), strict=True):
        assert ours.dtype == torch.float32
        assert 0.001 < (ours - exact).norm() / exact.norm() < most
    assert torch.equal(fast.eval()(maps), in_c(plain)(maps))


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=needs_bf16)])
@pytest.mark.parametrize("filters", [1, 27, 147, 263])
def test_the_gradients_products_take_any_number_of_filters(filters, bf16):
    plan = products.ProductPlan([(1, 1)] * 3, bf16=bf16)
    shapes = (19, 48), (filters, 48), (19, filters)
    maps, kernels, grads = (torch.randint(9, shape).float() for shape in shapes)  # exact in bf16
    operands = [each[..., None, None] for each in (maps, kernels, grads)]
    for role, exact in [(products.INPUTS, grads @ kernels), (products.KERNELS, grads.T @ maps)]:
        assert torch.equal(products._multiply(plan, role, operands).flatten(1), exact)


@pytest.mark.parametrize(
    ("count", "size"), [(24, (4, 4)), (25, (5, 5)), (29, (7, 7)), (67, (8, 8)), (3, (33, 14))]
)
def test_winograds_method_equals_torchs_convolution(count, size, monkeypatch):
    monkeypatch.delattr(convolution, "convolve")  # so that no other way is open
    torch.manual_seed(0)
    plain = nn.Conv2d(80, 48, 3, padding=1, bias=count == 25)
    assert_equals_float64(plain, torch.randn(count, 80, *size))


@pytest.mark.parametrize("count", [6, 40])
def test_winograds_method_gives_either_gradient_alone(count):
    layer = in_c(nn.Conv2d(64, 16, 3, padding=1, bias=False))
    maps = torch.randn(count, 64, 8, 8, generator=torch.manual_seed(0))
    of_maps, of_weight = torch.autograd.grad(
        layer(maps.requires_grad_()).sum(), [maps, layer.weight]
    )
    assert torch.equal(torch.autograd.grad(layer(maps.detach()).sum(), layer.weight)[0], of_weight)
    assert torch.equal(
        torch.autograd.grad(layer.requires_grad_(False)(maps).sum(), maps)[0], of_maps
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("size", [(4, 4), (8, 8), (4, 8), (7, 5), (1, 1)])
def test_a_strided_convolution_as_a_matrix_product_equals_the_plain_one(size, bias):
    torch.manual_seed(0)
    plain, maps = nn.Conv2d(64, 5, 3, 2, 1, bias=bias), torch.randn(24, 64, *size)
    fast = speed_up(copy.deepcopy(plain))
    assert isinstance(fast, SmallMapConv)
    exact = output_and_gradients(plain.double(), maps.double())
    for ours, theirs in zip(output_and_gradients(fast, maps), exact, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_winograds_method_can_be_turned_off(monkeypatch):
    torch.manual_seed(0)
    plain, maps = nn.Conv2d(64, 16, 3, padding=1), torch.randn(24, 64, 4, 4)
    by_winograd = speed_up(plain, native=True)(maps)
    monkeypatch.delattr(convolution, "by_winograd")
    direct = speed_up(plain, native=True, winograd=False)(maps)
    assert not torch.equal(direct, by_winograd)
    assert_close(direct, plain(maps), rtol=0, atol=1e-5)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("name", ["lenet5", "squeezenet", "resnet18"])
def test_a_swap_keeps_the_parameters_the_old_layers_and_the_random_stream(name, native):
    network = build(name).network
    parameters, random_state = list(network.named_parameters()), torch.get_rng_state()
    kinds = {layer: type(layer) for layer in network.modules()}
    assert speed_up(network, native) is network
    for (key, ours), (old_key, old) in zip(network.named_parameters(), parameters, strict=True):
        assert (key, id(ours)) == (old_key, id(old))
    is_chain = native and name == "lenet5"  # which keeps its plain layers
    assert (nn.Conv2d in map(type, network.modules())) == is_chain
    assert kinds == {layer: type(layer) for layer in kinds}
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["lenet5", "cnn4"])
def test_the_small_networks_compile_no_kernel_of_the_large_ones(name, monkeypatch):
    monkeypatch.delattr(swap, "library_of")
    assert swap.runs_natively(speed_up(build(name).network, native=True))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_a_folded_convolution_equals_torchs(size, stride):
    torch.manual_seed(0)
    plain = folded(nn.Conv2d(32, 48, 3, stride, 1), size)
    assert isinstance(plain, FoldedConv)
    assert_equals_float64(plain, torch.randn(7, 32, *size))


@given(st.integers(2, 17), st.integers(2, 17), st.sampled_from([(0, True), (1, False), (1, True)]))
def test_pooling_has_torchs_bits_among_ties_nans_and_infinities(height, width, form):
    plain = nn.MaxPool2d(3, 2, form[0], ceil_mode=form[1])
    values = torch.tensor([*range(20), torch.nan, *[-torch.inf] * 9])
    maps = values[torch.randint(30, (3, 32, height, width), generator=torch.manual_seed(0))]
    found, expected = (output_and_gradients(pool, maps) for pool in (in_c(plain), plain))
    assert found[0].grad_fn.name() == "CFunctionBackward"
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (0, 16, 5, 5), (2, 16, 9, 9)])
def test_other_maps_are_left_to_torch(shape):
    plain, maps = nn.Conv2d(shape[1], 16, 3), torch.randn(shape)
    assert torch.equal(in_c(plain)(maps), plain(maps))


@pytest.mark.parametrize("shape", [(2, 32, 5, 5), (2, 16, 2, 5)])
def test_maps_of_a_wrong_shape_get_torchs_error(shape):
    with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
        in_c(nn.Conv2d(16, 16, 3))(torch.randn(shape))


def every_kernel():
    torch.manual_seed(0)
    layers = nn.Conv2d(64, 48, 3, padding=1), nn.Tanh(), nn.Conv2d(48, 16, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2)), torch.randn(24, 64, 7, 7)


def test_second_derivatives_and_torch_func_work_as_on_the_plain_layers():
    plain, maps = every_kernel()
    plain.append(folded(nn.Conv2d(16, 16, 3, padding=1), (2, 2)))
    found = higher_derivatives(in_c(plain), maps)
    assert_near(found, higher_derivatives(plain.double(), maps.double()))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
def test_narrower_vectors_give_the_same_results(monkeypatch):
    plain, maps = every_kernel()
    expected = output_and_gradients(in_c(plain), maps)
    Path("sse-cc").write_text('#!/bin/sh\nexec cc "$@" -march=x86-64\n')
    Path("sse-cc").chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(Path("sse-cc").absolute()))
    caches = compiler.library_of, winograd.winograd_library
    try:
        for cache in caches:
            cache.cache_clear()
        found = output_and_gradients(in_c(plain), maps)
    finally:
        for cache in caches:
            cache.cache_clear()
    assert found[0].grad_fn.name() == "CFunctionBackward"
    assert_near(found, expected)


PRODUCTS = """
int main(void) {
    const Term terms[] = {{1, 0, 1, 1}, {0, 1, 0, 1}, {1, 1, 1, 0}};
    for (long m = 1; m <= 21; m += 10)
        for (long k = 1; k <= 263; k += 131)
            for (long n = 16; n <= 112; n += 96)
                for (int flip = 0; flip < 4; flip++) {
                    Strides left = flip & 1 ? (Strides){m, 1, 2 * m} : (Strides){k, 2 * k, 1};
                    Strides right = flip & 2 ? (Strides){k, 1, 2 * k} : (Strides){n, 2 * n, 1};
                    Shape shape = {m, k, n, left, right, {n, 2 * n, 1}};
                    multiply(&shape, terms, 3, filled(2 * m * k), filled(2 * k * n),
                             filled(2 * m * n));
                }
}
"""
POOLING = """
int main(void) {
    for (long side = 3; side <= 8; side++)
        for (long padding = 0; padding < 2; padding++) {
            long rows = (side + padding) / 2, inputs = 32 * side * side;
            Shape shape = {2, 16, side, side, rows, rows, padding};
            float *pooled = filled(32 * rows * rows);
            int32_t *argmax = (int32_t *)filled(32 * rows * rows);
            forward(&shape, filled(inputs), pooled, argmax);
            backward(&shape, pooled, argmax, filled(inputs));
        }
}
"""
WINOGRAD = """
// Touches the last value of each operand.
static int multiply(const Shape *shape, const Term *terms, long count, const float *left,
                    const float *right, float *result) {
#define LAST(name, rows, columns) \\
    name[terms[count - 1].name * shape->name.matrix + (shape->rows - 1) * shape->name.row + \\
         (shape->columns - 1) * shape->name.column]
    LAST(result, rows, columns) = LAST(left, rows, depth) * LAST(right, depth, columns);
    return 0;
}
int main(void) {
    for (long side = 3; side <= 9; side += 3)
        for (long block = 1; block <= 16; block *= 4) {
            long pixels = 2 * side * 5;
            float *maps = filled(16 * pixels), *kernels = filled(9 * 16 * 32);
            float *outputs = filled(32 * pixels);
            forward(multiply, 2, side, 5, 16, 32, block, maps, kernels, outputs);
            backward(multiply, 2, side, 5, 16, 32, block, maps, kernels, outputs,
                     block == 1 ? NULL : maps, side == 6 ? NULL : kernels);
        }
}
"""


@pytest.mark.parametrize(
    ("name", "main", "macros"),
    [
        ("products", PRODUCTS, {"BF16": 0}),
        pytest.param("products", PRODUCTS, {"BF16": 1}, marks=needs_bf16),
        ("pooling", POOLING, {}),
        ("winograd", WINOGRAD, {"TRANSFORMS": "{{1}}"}),
    ],
    ids=["products", "bf16", "pooling", "winograd"],
)
def test_the_kernels_stay_within_their_buffers_under_the_sanitizers(name, main, macros):
    run_under_sanitizers(name, main, **macros)
