"""SGD in C, which clips, decays and steps all of a network's tensors in two passes."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fedweave.models.kernels.compiler import library_of
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE


class Descent:
    """Steps some tensors in place. Each gradient must be laid out like its tensor."""

    def __init__(self, library: Any, values: Sequence[Tensor], momentum: float) -> None:
        self._library, self._values, self._momentum = library, values, momentum
        sizes, self._bytes = [each.numel() for each in values], [each.nbytes for each in values]
        self._list = ctypes.c_long(len(values)), (ctypes.c_long * len(values))(*sizes)
        room = sum(sizes) + CHANNEL_MULTIPLE * len(values) if momentum else 0
        self._velocities, self.is_at_rest = values[0].new_empty(room), True
        library.sum_of_squares.restype = ctypes.c_double

    @classmethod
    def of(cls, values: Sequence[Tensor], momentum: float) -> Self | None:
        """None if C cannot take these tensors, or cannot be compiled."""
        suit = all(each.is_cpu and each.dtype == torch.float32 and _dense(each) for each in values)
        return cls(library, values, momentum) if suit and (library := library_of("sgd")) else None

    def norm(self, gradients: Sequence[Tensor]) -> float:
        return math.sqrt(self._library.sum_of_squares(*self._list, self._addresses(gradients)))

    def step(self, gradients: Sequence[Tensor], scale: float, rate: float, decay: float) -> None:
        """Take a step on `scale` times the gradients."""
        tensors = self._addresses(gradients), self._addresses(self._values)
        velocities = ctypes.c_void_p(self._velocities.data_ptr())
        factors = map(ctypes.c_float, (scale, rate, self._momentum, decay))
        self._library.descend(*self._list, *tensors, velocities, self.is_at_rest, *factors)
        self.is_at_rest = not self._momentum
        torch.autograd.graph.increment_version(self._values)

    def _addresses(self, tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
        if [each.nbytes for each in tensors] != self._bytes:
            raise RuntimeError("A parameter has changed its size or type during training.")
        return (ctypes.c_void_p * len(tensors))(*[each.data_ptr() for each in tensors])


def _dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
