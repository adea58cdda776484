"""Defines `Codec`, which compresses a client's change, and says which tensors may be rounded."""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from fedweave.core.tensors import Tensors
from fedweave.errors import UsageError

SMALL = 1000  # numbers, up to which a tensor costs so little that it gets finer steps
STRETCH = 2**16  # numbers that are worked on at a time, so that they stay in the cache

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of a model's trainable tensors, by name."""


@dataclass(frozen=True, kw_only=True)
class Codec(ABC):
    """Turns the change that a client made to a model into a payload, and back."""

    coarseness: float = 1.0

    @abstractmethod
    def encode(
        self, change: Tensors, memory: Tensors, random: Generator
    ) -> tuple[Tensors, Tensors]:
        """Return the payload, whose tensors may have any names and lengths, and the new memory.

        `memory` is as the client's last accepted upload left it, and empty before the first.
        """

    @abstractmethod
    def decode(self, payload: Tensors, schema: Tensors) -> Tensors:
        """Return the change, in tensors like those of `schema`. An error refuses the reply."""


def import_codec(path: str) -> type[Codec]:
    try:
        codec = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"transfer={path} cannot be imported: {error}.") from error
    if not (isinstance(codec, type) and issubclass(codec, Codec)) or codec.__abstractmethods__:
        raise UsageError(f"transfer={path} is not a subclass of Codec with encode and decode.")
    return codec


def shapes_of(model: Tensors, parameters: Collection[str]) -> Shapes:
    return {name: tuple(model[name].shape) for name in sorted(parameters)}


def count_weights(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def weights_in(part: Tensors, shapes: Shapes) -> Tensors:
    """Pick the tensors that may be rounded: those named and shaped like trainable ones.

    A part without a negative value has none, since it holds such things as variances or counts.
    """
    alike = {
        name: part[name]
        for name, shape in shapes.items()
        if name in part and part[name].shape == shape and part[name].dtype == torch.float32
    }
    is_signed = any(each.numel() and each.min() < 0 for each in alike.values())
    return alike if is_signed or not any(each.any() for each in alike.values()) else {}


def flat(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.numpy(force=True).reshape(-1)


def root_mean_square(
    values: NDArray[np.float32], origin: NDArray[np.float32] | None = None
) -> float:
    """Compute it without BLAS, whose last bits depend on the number of threads."""
    total = 0.0
    for at in range(0, values.size, STRETCH):
        piece = values[at : at + STRETCH]
        piece = piece if origin is None else piece - origin[at : at + STRETCH]
        total += float(np.einsum("i,i", piece, piece))
    return math.sqrt(total / max(1, values.size))
