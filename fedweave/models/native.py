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
        count, _, height, width = maps.shape
        filters, _, side, _ = weight.shape
        shape = count, filters, (height - side + 1) // 2, (width - side + 1) // 2
        maps, weight = _channels_last(maps), _channels_last(weight)
        pooled = torch.empty(shape, memory_format=torch.channels_last)
        winners = torch.empty_like(pooled, dtype=torch.int32)
        _call(library.forward, count, maps, weight, bias.contiguous(), pooled, winners)
        ctx.save_for_backward(maps, weight, winners)
        ctx.library = library
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        maps, weight, winners = ctx.saved_tensors
        of_maps = torch.empty_like(maps) if ctx.needs_input_grad[0] else None
        gradients = of_maps, torch.empty_like(weight), torch.empty(len(weight))
        given = maps, weight, winners, _channels_last(slopes)
        _call(ctx.library.backward, len(maps), *given, *gradients)
        return *gradients, None


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _call(function: Any, count: int, *tensors: Tensor | None) -> None:
    addresses = (ctypes.c_void_p(None if each is None else each.data_ptr()) for each in tensors)
    if function(ctypes.c_long(count), *addresses):
        raise MemoryError("There is no memory left for a convolution.")
