"""SqueezeNet's Fire module as one function in C."""

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, are_unhooked, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.convolution import NativeConv, NativeFoldedConv
from fedweave.models.kernels.operands import channels_last, empty_maps, suit_c
from fedweave.models.kernels.pooling import NativePool
from fedweave.models.kernels.products import (
    INPUTS,
    KERNELS,
    OUTPUTS,
    ROLES,
    ProductPlan,
    product_for_c,
)

LAYERS = [{NativeConv, NativeFoldedConv}, {nn.ReLU}] * 3


class FirePlan(NamedTuple):
    for_c: Tensor
    inner_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    has_unused_taps: bool
    can_pool: bool  # which takes whole kernels of the usual sizes


class NativeFire(nn.Module):
    """Takes over the layers of torchvision's `Fire`, and runs them all at once where C can."""

    def __init__(self, fire: nn.Module) -> None:
        super().__init__()
        for name, layer in fire.named_children():
            self.add_module(name, layer)

    def forward(self, maps: Tensor) -> Tensor:
        if (outputs := self.fused(maps)) is not None:
            return outputs
        inner = self._activated("squeeze", maps)
        return torch.cat([self._activated(name, inner) for name in ("expand1x1", "expand3x3")], 1)

    def fused(self, maps: Tensor, pool: NativePool | None = None) -> Tensor | None:
        """Run the layers, and `pool` after them, as one function. None if C cannot."""
        layers: list[Any] = list(self._modules.values())
        if not (_are_stock(layers) and are_unhooked(*layers)):
            return None
        convs = layers[::2]
        parameters = [each for conv in convs for each in (conv.weight, conv.bias)]
        plan = _plan_for(convs, maps, parameters)
        if not plan or (pool and not plan.can_pool):
            return None
        ways = partial(_in_c, plan, pool), partial(_by_torch, convs, pool)
        return run_kernel(*ways, maps, *parameters, reads_output=True)

    def _activated(self, name: str, maps: Tensor) -> Any:
        return getattr(self, f"{name}_activation")(getattr(self, name)(maps))


def _are_stock(layers: Sequence[nn.Module]) -> bool:
    return len(layers) == len(LAYERS) and all(map(set.__contains__, LAYERS, map(type, layers)))


def _plan_for(convs: Sequence[Any], maps: Tensor, parameters: Sequence[Any]) -> FirePlan | None:
    """Plan the module for these operands. None if it has to run layer by layer."""
    weights, biases = parameters[::2], parameters[1::2]
    if any(bias is None for bias in biases) or not suit_c(maps, *parameters):
        return None
    inner, half, other_half = filters = [weight.shape[0] for weight in weights]
    if half != other_half or [bias.shape for bias in biases] != [(each,) for each in filters]:
        return None
    (squeeze, narrow, wide), shape = convs, maps.shape
    squeezed = shape[0], inner, *shape[2:]
    if type(wide) is NativeConv and wide.suits_winograd(squeezed):
        return None
    plans = squeeze.plan_for(shape), narrow.plan_for(squeezed), wide.plan_for(squeezed)
    return _plan(plans, shape, inner, half) if all(plans) else None


@cache
def _plan(
    plans: tuple[ProductPlan, ...], shape: torch.Size, inner: int, half: int
) -> FirePlan | None:
    (count, channels, *size), (squeeze, narrow, wide) = shape, plans
    if any(list(plan.sizes[OUTPUTS]) != size for plan in plans):
        return None
    products = [
        *(product_for_c(squeeze, role, count, channels, inner, 0, False) for role in ROLES),
        *(product_for_c(narrow, role, count, inner, half, half, False) for role in ROLES),
        *(product_for_c(wide, role, count, inner, half, half, role == INPUTS) for role in ROLES),
    ]
    numbers = [count * prod(size), inner, half, *(each for one in products for each in one)]
    return FirePlan(
        torch.tensor(numbers, device="cpu"),
        (count, inner, *size),
        (count, 2 * half, *size),
        has_unused_taps=not all(plan.is_covered[KERNELS] for plan in plans),
        can_pool=(narrow.sizes[KERNELS], wide.sizes[KERNELS]) == ((1, 1), (3, 3)),
    )


def _in_c(plan: FirePlan, pool: NativePool | None, *given: Tensor) -> tuple[Tensor, Pullback]:
    # A folded weight has its channels last as it is.
    inputs = [channels_last(each) if each.dim() == 4 else each.contiguous() for each in given]
    shape, pooling, library = plan.output_shape, None, library_of("fire")
    if pool:
        pooling = pool.shape_for(shape)
        shape = *shape[:2], *pooling.tolist()[4:6]
    inner, outputs = empty_maps(*plan.inner_shape), empty_maps(*shape)
    argmax = torch.empty_like(outputs, dtype=torch.int32) if pool else None
    arguments = plan.for_c, pooling, _addresses(inputs), inner, outputs, argmax
    call(library.fire, *arguments)

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        new_like = torch.zeros_like if plan.has_unused_taps else torch.empty_like
        results = torch.empty_like(inputs[0]) if wanted[0] else None, *map(new_like, inputs[1:])
        call(library.differentiate, *arguments, channels_last(grads), _addresses(results))
        return results

    return outputs, pullback


def _addresses(tensors: Sequence[Tensor | None]) -> Tensor:
    """Build the C source's `Inputs`."""
    return torch.tensor([0 if each is None else each.data_ptr() for each in tensors], device="cpu")


def _by_torch(
    convs: Sequence[Any], pool: NativePool | None, maps: Tensor, *parameters: Tensor
) -> Tensor:
    def activated(at: int, maps: Tensor) -> Tensor:
        conv, (weight, bias) = convs[at], parameters[2 * at : 2 * at + 2]
        if type(conv) is NativeFoldedConv:
            return conv.as_dense(maps, weight, bias).relu()
        return functional.conv2d(maps, weight, bias, conv.stride, conv.padding).relu()

    inner = activated(0, maps)
    outputs = torch.cat([activated(1, inner), activated(2, inner)], 1)
    return pool.by_torch(outputs) if pool else outputs
