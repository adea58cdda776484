"""Winograd's method: 36 products per pair of channels for a 4×4 tile, in place of 144.

It rounds more than a direct convolution does. `train.winograd=false` turns it off.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from fedweave.models.kernels.autograd import Pullback
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.geometry import Size
from fedweave.models.kernels.operands import channels_last, empty_maps
from fedweave.models.kernels.products import address_of_multiply

TILE = 4
SPAN = TILE + 2
# For the least rounding error, which is 4.8 times a direct convolution's. Infinity is one more.
POINTS = (0, 3 / 2, -3 / 2, 2 / 3, -2 / 3)
BLOCK = 64  # tiles whose points stay in the cache


def by_winograd(maps: Tensor, kernels: Tensor, bf16: bool = False) -> tuple[Tensor, Pullback]:
    """Convolve with 3×3 kernels in C, at a stride and a padding of 1."""
    maps, kernels = channels_last(maps), channels_last(kernels)
    (count, channels, *size), filters = maps.shape, kernels.shape[0]
    # Each block goes through all the kernels' points, so many channels need many tiles.
    block = min(count_tiles(maps.shape), max(BLOCK, channels))
    task = address_of_multiply(bf16), count, *size, channels, filters, block
    outputs = empty_maps(count, filters, *size)
    call(winograd_library().forward, *task, maps, kernels, outputs)

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        pairs = zip((maps, kernels), wanted, strict=True)
        found = [empty_maps(*each.shape) if is_wanted else None for each, is_wanted in pairs]
        call(winograd_library().backward, *task, maps, kernels, channels_last(grads), *found)
        return found

    return outputs, pullback


def count_tiles(shape: Size) -> int:
    count, _, height, width = shape
    return count * len(range(0, height, TILE)) * len(range(0, width, TILE))


@cache
def winograd_library() -> Any:
    return library_of("winograd", TRANSFORMS=",".join(map(_initializer, _transforms())))


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the transforms of a tile's inputs, a kernel and the outputs, as points × positions.

    Multiplying polynomials is evaluating both, multiplying, and interpolating. Correlation is that
    transposed: the input goes through the interpolation, and the output through an evaluation.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(SPAN)).T, evaluation(3), evaluation(TILE)


def _initializer(matrix: np.ndarray) -> str:
    return str(matrix.round(12).tolist()).translate(str.maketrans("[]", "{}"))
