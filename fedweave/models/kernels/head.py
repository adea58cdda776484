"""A linear head's cross-entropy and its gradients, as one call of C."""

import ctypes
from typing import Any, Self

import torch
from torch import Tensor

from fedweave.models.kernels.compiler import library_of

_CROSS_ENTROPY = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long, *[ctypes.c_void_p] * 10)


class CrossEntropy:
    """Differentiates the mean loss of a batch of features. Each call overwrites the gradients."""

    def __init__(self, library: Any, count: int, operands: list[Tensor]) -> None:
        weight, bias, *offset = self._operands = operands
        self._function = _CROSS_ENTROPY(("cross_entropy", library))
        self.gradients = [torch.empty_like(weight), torch.empty_like(bias)]
        self._grad_features = weight.new_empty(count, weight.shape[1])
        self._scores = torch.empty_like(bias)
        fixed = weight, bias, self._scores, self._grad_features, *self.gradients
        self._addresses = [offset[0].data_ptr() if offset else None, *map(Tensor.data_ptr, fixed)]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], weight: Tensor, bias: Tensor, offset: Tensor | None = None
    ) -> Self | None:
        """Prepare for features of this shape. None if C cannot take them, or these operands."""
        classes, features = weight.shape
        shifts = [bias] if offset is None else [bias, offset]
        suit = all(
            each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
            for each in (weight, *shifts)
        )
        if not (suit and shape[1:] == (features,) and all(s.shape == (classes,) for s in shifts)):
            return None
        library = library_of("head", FEATURES=features, CLASSES=classes)
        return cls(library, shape[0], [weight, *shifts]) if library else None

    def __call__(self, features: Tensor, labels: Tensor, total: Tensor) -> Tensor:
        """Add the examples' losses to `total`, and return the gradient of the features."""
        count = self._grad_features.shape[0]
        labels = labels.contiguous()
        if labels.dtype != torch.int64 or labels.shape != (count,):
            raise ValueError(f"The labels should be {count} integers of 64 bits.")
        given = features.data_ptr(), labels.data_ptr(), total.data_ptr()
        if (done := self._function(count, *given, *self._addresses)) < count:
            raise IndexError(f"Target {labels[done]} is out of bounds.")
        return self._grad_features
