"""A linear head's cross-entropy and its gradients, as one call of C."""

import ctypes
from typing import Any, Self

import torch
from torch import Tensor

from fedweave.models.kernels.compiler import library_of

_CROSS_ENTROPY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * 8)


class CrossEntropy:
    """Differentiates the mean loss of a batch of features. Each call overwrites the gradients."""

    def __init__(self, library: Any, count: int, weight: Tensor, bias: Tensor) -> None:
        self._function = _CROSS_ENTROPY(("cross_entropy", library))
        self._weights = weight, bias
        self.grad_features = weight.new_empty(count, weight.shape[1])
        self.gradients = [torch.empty_like(weight), torch.empty_like(bias)]

    @classmethod
    def of(cls, shape: tuple[int, ...], weight: Tensor, bias: Tensor) -> Self | None:
        """Prepare for features of this shape. None if C cannot take them, or these weights."""
        classes, features = weight.shape
        suit = all(
            each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
            for each in (weight, bias)
        )
        if not (suit and shape[1:] == (features,) and bias.shape == (classes,)):
            return None
        library = library_of("head", FEATURES=features, CLASSES=classes)
        return cls(library, shape[0], weight, bias) if library else None

    def __call__(self, features: Tensor, labels: Tensor, total: Tensor) -> bool:
        """Add the examples' losses to `total`. False if it leaves these labels to torch."""
        count = self.grad_features.shape[0]
        if labels.dtype != torch.int64 or labels.shape != (count,) or not labels.is_contiguous():
            return False
        tensors = features, labels, *self._weights, total, self.grad_features, *self.gradients
        return not self._function(count, *[each.data_ptr() for each in tensors])
