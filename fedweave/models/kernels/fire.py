"""SqueezeNet's Fire modules in C: as many as follow one another, as one function."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, are_unhooked, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.convolution import NativeConv, NativeFoldedConv
from fedweave.models.kernels.geometry import Size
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

LAYERS: list[tuple[type, ...]] = [(NativeConv, NativeFoldedConv), (nn.ReLU,)] * 3
NO_POOLING = (0,) * 7


@dataclass(frozen=True, eq=False)
class Plan:
    numbers: list[int]  # the C source's `Plan`
    output_shape: Size
    kept: int  # floats that the gradient needs
    has_unused_taps: bool


class Link(NamedTuple):
    """A Fire module that is ready to run in C, with the pooling that it takes along."""

    plan: Plan
    convs: list[Any]
    pool: NativePool | None
    parameters: list[Tensor]


class NativeFire(nn.Module):
    """Takes over the layers of torchvision's `Fire`, and runs them all at once where C can."""

    def __init__(self, fire: nn.Module) -> None:
        super().__init__()
        for name, layer in fire.named_children():
            self.add_module(name, layer)

    def forward(self, maps: Tensor) -> Tensor:
        if suit_c(maps) and (link := self.link_for(maps, maps.shape)):
            return run_fires([link], maps)
        inner = self._activated("squeeze", maps)
        return torch.cat([self._activated(name, inner) for name in ("expand1x1", "expand3x3")], 1)

    def link_for(self, like: Tensor, shape: Size, pool: NativePool | None = None) -> Link | None:
        """Prepare for maps of this shape, and of the kind of `like`. None if C cannot take them."""
        layers: list[Any] = list(self._modules.values())
        if not (_are_stock(layers) and are_unhooked(*layers)):
            return None
        convs = layers[::2]
        parameters = [each for conv in convs for each in (conv.weight, conv.bias)]
        if any(each is None for each in parameters) or not suit_c(like, *parameters):
            return None
        plan = _plan_for(convs, parameters, shape, pool)
        return Link(plan, convs, pool, parameters) if plan else None

    def _activated(self, name: str, maps: Tensor) -> Any:
        return getattr(self, f"{name}_activation")(getattr(self, name)(maps))


def run_fires(links: Sequence[Link], maps: Tensor) -> Tensor:
    """Run the modules in turn, in one call: Python is slow after C has had the caches."""
    parameters = [each for link in links for each in link.parameters]
    in_c = partial(_in_c, tuple(link.plan for link in links))
    return run_kernel(in_c, partial(_by_torch, links), maps, *parameters)


def _are_stock(layers: Sequence[nn.Module]) -> bool:
    pairs = zip(layers, LAYERS, strict=False)
    return len(layers) == len(LAYERS) and all(type(layer) in kinds for layer, kinds in pairs)


def _plan_for(
    convs: Sequence[Any], parameters: Sequence[Tensor], shape: Size, pool: NativePool | None
) -> Plan | None:
    inner, half = parameters[0].shape[0], parameters[2].shape[0]
    filters = [parameters[4].shape[:1], *(bias.shape for bias in parameters[1::2])]
    (squeeze, narrow, wide), squeezed = convs, (shape[0], inner, *shape[2:])
    if filters != [(half,), (inner,), (half,), (half,)]:
        return None
    if type(wide) is NativeConv and wide.suits_winograd(squeezed):
        return None
    plans = squeeze.plan_for(shape), narrow.plan_for(squeezed), wide.plan_for(squeezed)
    if not all(plans) or (pool and not pool.has_usual_window()):
        return None
    pooling = pool.shape_for((shape[0], 2 * half, *shape[2:])).tolist() if pool else NO_POOLING
    return _plan(plans, shape, inner, half, tuple(pooling))


@cache
def _plan(
    plans: tuple[ProductPlan, ...], shape: Size, inner: int, half: int, pooling: tuple[int, ...]
) -> Plan | None:
    (count, channels, *size), (squeeze, narrow, wide) = shape, plans
    pixels, pools = count * prod(size), pooling != NO_POOLING
    if any(list(plan.sizes[OUTPUTS]) != size for plan in plans):
        return None
    if pools and (narrow.sizes[KERNELS], wide.sizes[KERNELS]) != ((1, 1), (3, 3)):  # if folded
        return None
    products = [
        *(product_for_c(squeeze, role, count, channels, inner, 0, False) for role in ROLES),
        *(product_for_c(narrow, role, count, inner, half, half, False) for role in ROLES),
        *(product_for_c(wide, role, count, inner, half, half, role == INPUTS) for role in ROLES),
    ]
    output_shape = count, 2 * half, *(pooling[4:6] if pools else size)
    kept = pixels * inner + prod(output_shape) * (2 if pools else 1)
    numbers = [pixels, inner, half, kept, *pooling, *(n for one in products for n in one)]
    return Plan(numbers, output_shape, kept, not all(plan.is_covered[KERNELS] for plan in plans))


def _in_c(plans: tuple[Plan, ...], maps: Tensor, *given: Tensor) -> tuple[Tensor, Pullback]:
    # A folded weight has its channels last as it is.
    parameters = [channels_last(each) if each.dim() == 4 else each.contiguous() for each in given]
    maps, outputs = channels_last(maps), empty_maps(*plans[-1].output_shape)
    kept = maps.new_empty(sum(plan.kept for plan in plans))
    library, table = library_of("fire"), _table(plans)
    call(library.run_all, len(plans), table, _addresses(parameters), maps, kept, outputs)

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        has_gaps = any(plan.has_unused_taps for plan in plans)
        of_parameters = list(map(torch.zeros_like if has_gaps else torch.empty_like, parameters))
        of_maps = torch.empty_like(maps) if wanted[0] else None
        known = table, _addresses(parameters), maps, kept, channels_last(grads)
        call(library.differentiate_all, len(plans), *known, _addresses(of_parameters), of_maps)
        return of_maps, *of_parameters

    return outputs, pullback


@cache
def _table(plans: tuple[Plan, ...]) -> Tensor:
    return torch.tensor([plan.numbers for plan in plans], device="cpu")


def _addresses(tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor([each.data_ptr() for each in tensors], device="cpu")


def _by_torch(links: Sequence[Link], maps: Tensor, *given: Tensor) -> Tensor:
    parameters = iter(given)

    def activated(conv: Any, maps: Tensor) -> Tensor:
        weight, bias = next(parameters), next(parameters)
        if type(conv) is NativeFoldedConv:
            return conv.as_dense(maps, weight, bias).relu()
        return functional.conv2d(maps, weight, bias, conv.stride, conv.padding).relu()

    for _, (squeeze, narrow, wide), pool, _ in links:
        inner = activated(squeeze, maps)
        maps = torch.cat([activated(narrow, inner), activated(wide, inner)], 1)
        maps = pool.by_torch(maps) if pool else maps
    return maps
