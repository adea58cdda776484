"""A convolution, its pooling and its ReLU as one function in C, compiled on first use."""

import ctypes
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedweave.models.compiler import NO_COMPILER, CompilerError, load_kernels

log = logging.getLogger(__name__)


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
    if channels != expected or min(height, width) <= side or weight.dtype != maps.dtype:
        return None
    return _compile(CHANNELS=channels, HEIGHT=height, WIDTH=width, FILTERS=filters, SIDE=side)


@cache
def _compile(**sizes: int) -> ctypes.CDLL | None:
    try:
        return load_kernels(**sizes)
    except CompilerError as error:
        _warn_once(str(error))
        return None


@cache
def _warn_once(cause: str) -> None:
    log.warning(NO_COMPILER, cause)


class ConvPoolRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, library: ctypes.CDLL
    ) -> Tensor:
        pooled, winners = forward(library, maps, weight, bias)
        ctx.save_for_backward(maps, weight, winners)
        ctx.library = library
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        maps, weight, winners = ctx.saved_tensors
        return *backward(ctx.library, maps, weight, winners, slopes, ctx.needs_input_grad[0]), None


def forward(
    library: ctypes.CDLL, maps: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The pooled maps, and the window that won each of their values."""
    count, _, height, width = maps.shape
    filters, _, side, _ = weight.shape
    shape = count, filters, (height - side + 1) // 2, (width - side + 1) // 2
    pooled = torch.empty(shape, memory_format=torch.channels_last)
    winners = torch.empty_like(pooled, dtype=torch.int32)
    given = _channels_last(maps), _channels_last(weight), bias.contiguous()
    _call(library.forward, count, *given, pooled, winners)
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
    maps, weight, slopes = _channels_last(maps), _channels_last(weight), _channels_last(slopes)
    of_maps = torch.empty_like(maps) if to_maps else None
    gradients = of_maps, torch.empty_like(weight), torch.empty(weight.shape[0])
    _call(library.backward, maps.shape[0], maps, weight, winners, slopes, *gradients)
    return gradients


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _call(function: Any, count: int, *tensors: Tensor | None) -> None:
    addresses = (ctypes.c_void_p(None if each is None else each.data_ptr()) for each in tensors)
    if function(ctypes.c_long(count), *addresses):
        raise MemoryError("There is no memory left for a convolution.")
