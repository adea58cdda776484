"""A convolution, its pooling and its ReLU as one function in C, compiled on first use."""

import ctypes
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedweave.models.native_source import SOURCE

# The source is in vectors already, and GCC's vectorizer would push its sums out of the registers.
FLAGS = ("-O2", "-fno-tree-vectorize", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")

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


def has_compiler() -> bool:
    return shutil.which(_compiler()[0]) is not None


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def library_for(maps: Tensor, weight: Tensor) -> ctypes.CDLL | None:
    """None where torch has to do the work, or to name what is wrong with the shapes."""
    (_, channels, height, width), (filters, expected, side, _) = maps.shape, weight.shape
    if channels != expected or min(height, width) <= side or weight.dtype != maps.dtype:
        return None
    return _compile(CHANNELS=channels, HEIGHT=height, WIDTH=width, FILTERS=filters, SIDE=side)


@cache
def _compile(**sizes: int) -> ctypes.CDLL | None:
    """It is built for this very CPU, and so is not kept where another machine might find it."""
    compiler = _compiler()
    macros = [f"-D{name}={size}" for name, size in sizes.items()]
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "native.so"))
        try:
            command = [*compiler, *FLAGS, *macros, "-x", "c", "-", "-o", file]
            subprocess.run(command, input=SOURCE.encode(), check=True, capture_output=True)
            return ctypes.CDLL(file)
        except (OSError, subprocess.CalledProcessError):
            _warn_of_no_compiler(compiler[0])
            return None


@cache
def _warn_of_no_compiler(name: str) -> None:
    log.warning(
        "train.native: %s is missing or cannot build the kernels, so torch's slower ones run, "
        "with other last bits. Install GCC 12 or later or Clang, or name it in CC.",
        name,
    )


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
