"""Swaps a network's layers for quicker ones, which take over their parameters under the same names.

Outputs and gradients are those of the plain layers, within float tolerance.
"""

from collections import OrderedDict
from itertools import pairwise

from torch import nn

from fedweave.models.kernels.autograd import are_unhooked
from fedweave.models.kernels.chain import NativeChain, chained
from fedweave.models.kernels.compiler import build_failure, has_bf16, library_of
from fedweave.models.kernels.convolution import NativeConv, NativeFoldedConv
from fedweave.models.kernels.dropout import QuickDropout
from fedweave.models.kernels.fire import NativeFire
from fedweave.models.kernels.folding import FoldedConv
from fedweave.models.kernels.geometry import is_plain_conv
from fedweave.models.kernels.norm import NativeBlock, NativeNorm
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE
from fedweave.models.kernels.pooling import NativePool, SparingAverage
from fedweave.models.kernels.products import products_in
from fedweave.models.kernels.sequence import FusingSequence
from fedweave.models.kernels.small_maps import PoolingConv, SmallMapConv
from fedweave.models.kernels.stem import NativeStem
from fedweave.models.kernels.winograd import winograd_library

IN_C = NativeChain, NativeConv, NativeFoldedConv, NativePool, NativeStem, NativeNorm


def speed_up(
    network: nn.Module, native: bool = False, winograd: bool = True, bf16: bool = False
) -> nn.Module:
    """Swap the layers of `network` in place and return it, or return a lone layer's stand-in.

    It is for networks that call their layers only as they are nested, in each `Sequential`'s order.
    With `bf16`, the convolutions in C train in it, if this CPU can.
    """
    if native and (small := chained(network)):
        return small
    for sequence in [module for module in network.modules() if type(module) is nn.Sequential]:
        _pool_early(sequence)
    bf16 = bf16 and native and has_bf16()
    return _swapped(network, native and _can_build_all(bf16), winograd, bf16)


def runs_natively(network: nn.Module) -> bool:
    """Whether any layer of `network` runs in C on this machine."""
    return any(isinstance(layer, IN_C) for layer in network.modules()) and not build_failure()


def trains_in_bf16(network: nn.Module) -> bool:
    """Whether any layer of `network` rounds to bf16 by itself."""
    kinds = NativeConv, NativeFoldedConv
    return any(isinstance(layer, kinds) and layer.bf16 for layer in network.modules())


def _can_build_all(bf16: bool) -> bool:
    products = map(products_in, {False, bf16})  # scoring is in float32
    others = map(library_of, ("pooling", "stem", "fire", "norm"))
    return all([*products, *others, winograd_library()])


def _swapped(layer: nn.Module, in_c: bool, winograd: bool, bf16: bool) -> nn.Module:
    for name, child in layer.named_children():
        stand_in = _swapped(child, in_c, winograd, bf16)
        stand_in.training = child.training
        layer.add_module(name, stand_in)
    if in_c and is_plain_conv(layer) and layer.in_channels < CHANNEL_MULTIPLE:
        return NativeStem(layer, bf16)
    if is_plain_conv(layer):
        return NativeConv(layer, winograd, bf16) if in_c else SmallMapConv(layer)
    if in_c and type(layer) is FoldedConv:
        return NativeFoldedConv(layer, bf16)
    if in_c and type(layer) is nn.MaxPool2d:
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return NativePool(*window, ceil_mode=layer.ceil_mode)
    if in_c and type(layer).__name__ == "ResNet":  # whose pooling commutes with its ReLU too
        layer.relu, layer.maxpool = layer.maxpool, layer.relu
    return _fused(layer) if in_c else layer


def _fused(layer: nn.Module) -> nn.Module:
    """Return a stand-in that makes fewer passes over the maps, if there is one."""
    kind = type(layer).__name__  # torchvision takes a second to import
    if not are_unhooked(layer):
        return layer
    if type(layer) is nn.BatchNorm2d:
        return NativeNorm(layer)
    if type(layer) is nn.Sequential and NativePool in map(type, layer):
        return FusingSequence(OrderedDict(layer._modules))
    if type(layer) is nn.Dropout:
        return QuickDropout(layer.p, layer.inplace)
    if type(layer) is nn.AdaptiveAvgPool2d:
        return SparingAverage(layer.output_size)
    if kind == "Fire":
        return NativeFire(layer)
    if kind == "BasicBlock":
        return NativeBlock(layer)
    return layer


def _pool_early(sequence: nn.Sequential) -> None:
    for at, (layer, pool) in enumerate(pairwise(list(sequence))):
        if type(pool) is not nn.MaxPool2d:
            continue
        if type(layer) is nn.ReLU:  # the two commute, and the ReLU has less to do afterwards
            sequence[at], sequence[at + 1] = pool, nn.ReLU()
        elif is_plain_conv(layer):
            sequence[at], sequence[at + 1] = PoolingConv(layer, pool), nn.Identity()
