"""A convolution, its pooling and its ReLU as one function in C, compiled on first use."""

import ctypes
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.kernels.autograd import PullBack, run_kernel
from fedweave.kernels.c.stage import SOURCE
from fedweave.kernels.compiler import call, library_of
from fedweave.kernels.operands import channels_last, suit_c


class NativeStage(nn.Conv2d):
    bias: Tensor

    def forward(self, maps: Tensor) -> Tensor:
        operands = maps, self.weight, self.bias
        if suit_c(*operands) and (library := library_for(maps, self.weight)):
            return run_kernel(partial(_in_c, library), _by_torch, *operands)
        return _by_torch(*operands)


def fits(conv: nn.Conv2d, pool: nn.Module, relu: nn.Module) -> bool:
    """Whether these three layers are what the C source computes."""
    return (
        (conv.stride, conv.padding) == ((1, 1), (0, 0))
        and conv.kernel_size[0] == conv.kernel_size[1]
        and conv.bias is not None
        and type(pool) is nn.MaxPool2d
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (2, 2, 0, 1)
        and not pool.ceil_mode
        and type(relu) is nn.ReLU
    )


def library_for(maps: Tensor, weight: Tensor) -> ctypes.CDLL | None:
    """None where torch has to do the work, or to name what is wrong with the shapes."""
    (_, channels, height, width), (filters, expected, side, _) = maps.shape, weight.shape
    if channels != expected or min(height, width) <= side:
        return None
    return library_of(
        SOURCE, CHANNELS=channels, HEIGHT=height, WIDTH=width, FILTERS=filters, SIDE=side
    )


def forward(
    library: ctypes.CDLL, maps: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The pooled maps, and the window that won each of their values."""
    count, _, height, width = maps.shape
    filters, _, side, _ = weight.shape
    shape = count, filters, (height - side + 1) // 2, (width - side + 1) // 2
    pooled = torch.empty(shape, memory_format=torch.channels_last)
    winners = torch.empty_like(pooled, dtype=torch.int32)
    given = channels_last(maps), channels_last(weight), bias.contiguous()
    call(library.forward, count, *given, pooled, winners)
    return pooled, winners


def backward(
    library: ctypes.CDLL,
    maps: Tensor,
    weight: Tensor,
    winners: Tensor,
    slopes: Tensor,
    to_maps: bool,
) -> tuple[Any, Tensor, Tensor]:
    """The gradients by the maps, or None; by the weight; and by the bias."""
    maps, weight, slopes = channels_last(maps), channels_last(weight), channels_last(slopes)
    of_maps = torch.empty_like(maps) if to_maps else None
    gradients = of_maps, torch.empty_like(weight), torch.empty(weight.shape[0])
    call(library.backward, maps.shape[0], maps, weight, winners, slopes, *gradients)
    return gradients


def _in_c(
    library: ctypes.CDLL, maps: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, PullBack]:
    pooled, winners = forward(library, maps, weight, bias)
    return pooled, lambda slopes, wanted: backward(
        library, maps, weight, winners, slopes, wanted[0]
    )


def _by_torch(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.max_pool2d(functional.conv2d(maps, weight, bias), 2).relu()
