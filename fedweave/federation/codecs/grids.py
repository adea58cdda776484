"""Rounds a model to a grid for the way down, and codes one rounded model as a change to another.

The grid follows from the model and the initial one alone, and the coding loses nothing. So what a
client holds decides how many bytes it is sent, and never which values it gets.
"""

import hashlib
import io
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from fedweave.core.tensors import Tensors
from fedweave.federation.codecs.base import SMALL, STRETCH, Shapes, flat, root_mean_square
from fedweave.federation.codecs.integers import (
    Integers,
    check_ended,
    read_integers,
    read_numbers,
    type_for,
    write_integers,
)

# A step is the smaller of these shares of two root mean squares, to the nearest power of two.
OF_DRIFT = 1 / 2  # of the distance from the initial weights, so that fine-tuning is not drowned
OF_WEIGHTS = 1 / 10
OF_UNTRAINED = 1 / 32  # of weights that are still the initial ones
FOR_SMALL = 1 / 8  # a further factor
LEAST_EXPONENT, MOST_BITS = -120, 23  # of float32
LEFT_OUT = -128  # in place of an exponent


@dataclass(frozen=True, eq=False)
class Rounded:
    """Holds weights, each of which is an integer times its tensor's power of two."""

    integers: dict[str, Integers]
    exponents: dict[str, int]

    @classmethod
    def of(cls, weights: Tensors, initial: Tensors, coarseness: float) -> Self:
        """Round to the nearest. A tensor that is not finite is left out."""
        rounded = cls({}, {})
        for name, tensor in weights.items():
            values = flat(tensor)
            if not (values.size and math.isfinite(size := root_mean_square(values))):
                continue
            drift = root_mean_square(values, flat(initial[name]))
            step = min(drift * OF_DRIFT, size * OF_WEIGHTS) if drift else size * OF_UNTRAINED
            step *= coarseness * (1 if values.size > SMALL else FOR_SMALL)
            largest = float(max(values.max(), -values.min()))
            step = max(step, largest / 2**MOST_BITS, 2.0**LEAST_EXPONENT)
            scale = 2.0 ** -(exponent := round(math.log2(step)))
            integers = np.empty(values.size, type_for(largest * scale + 1))
            for at in range(0, values.size, STRETCH):
                integers[at : at + STRETCH] = np.rint(values[at : at + STRETCH] * scale)
            rounded.integers[name] = integers.reshape(tensor.shape)
            rounded.exponents[name] = exponent
        return rounded

    @cached_property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for name, each in sorted(self.integers.items()):
            hashed.update(repr((name, each.shape, each.itemsize, self.exponents[name])).encode())
            hashed.update(each.data)
        return hashed.hexdigest()

    @cached_property
    def weights(self) -> Tensors:
        """Return the values, which are shared and must not be changed."""
        return {
            name: torch.from_numpy(each).float().mul_(2.0 ** self.exponents[name])
            for name, each in self.integers.items()
        }

    def change_from(self, base: "Rounded", shapes: Shapes) -> bytes:
        stream = io.BytesIO()
        for name in shapes:
            stream.write(struct.pack("b", exponent := self.exponents.get(name, LEFT_OUT)))
            if exponent != LEFT_OUT:
                integers = self.integers[name].ravel()
                write_integers(stream, integers - base._guess(name, exponent, integers.dtype))
        return stream.getvalue()

    def changed_by(self, change: bytes, shapes: Shapes) -> "Rounded":
        """Undo `change_from`. Raises ValueError for a change that does not fit `shapes`."""
        stream, changed = io.BytesIO(change), Rounded({}, {})
        for name, shape in shapes.items():
            (exponent,) = read_numbers(stream, "b")
            if exponent != LEFT_OUT:
                integers = read_integers(stream, math.prod(shape))
                integers += self._guess(name, exponent, integers.dtype)
                changed.integers[name], changed.exponents[name] = integers.reshape(shape), exponent
        check_ended(stream)
        return changed

    def _guess(self, name: str, exponent: int, dtype: np.dtype) -> Integers:
        """Move a tensor to another grid. An overflow does no harm, as both sides wrap alike."""
        if name not in self.integers:
            return np.zeros(1, dtype)
        integers = self.integers[name].ravel()
        if shift := max(-MOST_BITS, min(self.exponents[name] - exponent, MOST_BITS)):
            wide = integers.astype(np.int32)
            integers = wide << shift if shift > 0 else (wide + (1 << -shift - 1)) >> -shift
        return integers.astype(dtype, copy=False)


NOTHING = Rounded({}, {})
"""The base of a whole model."""
