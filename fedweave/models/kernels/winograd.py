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
from fedweave.models.kernels.operands import channels_last, empty_maps
from fedweave.models.kernels.products import INPUTS, KERNELS, OUTPUTS, ProductPlan, convolve

TILE = 4
SPAN = TILE + 2
# For the least rounding error, which is 4.8 times a direct convolution's. Infinity is one more.
POINTS = (0, 3 / 2, -3 / 2, 2 / 3, -2 / 3)


def _one_axis() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the transforms of a tile's inputs, a kernel and the outputs, as points × positions.

    Multiplying polynomials is evaluating both, multiplying, and interpolating. Correlation is that
    transposed: the input goes through the interpolation, and the output through an evaluation.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(SPAN)).T, evaluation(3), evaluation(TILE)


def by_winograd(maps: Tensor, kernels: Tensor, bf16: bool = False) -> tuple[Tensor, Pullback]:
    """Convolve square maps with 3×3 kernels in C, at a stride and a padding of 1."""
    side = maps.shape[2]
    products, of_products = convolve(
        _point_by_point(bf16), _to_points(maps, INPUTS), _to_points(kernels, KERNELS)
    )

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        of_tiles, of_kernels = of_products(_to_points(grads, OUTPUTS), wanted)
        return [
            None if of_tiles is None else _from_points(of_tiles, INPUTS, side),
            None if of_kernels is None else _from_points(of_kernels, KERNELS, 3),
        ]

    return _from_points(products, OUTPUTS, side), pullback


@cache
def _point_by_point(bf16: bool) -> ProductPlan:
    return ProductPlan([(SPAN, SPAN)] * 3, [(point,) * 3 for point in range(SPAN**2)], bf16)


def _to_points(maps: Tensor, role: int) -> Tensor:
    count, channels, side, _ = maps.shape
    points = empty_maps(count * _count_tiles(side), channels, SPAN, SPAN)
    call(transforms_of(role).to_points, count, side, channels, channels_last(maps), points)
    return points


def _from_points(points: Tensor, role: int, side: int) -> Tensor:
    """Apply the transpose of `_to_points`."""
    count, channels = points.shape[0] // _count_tiles(side), points.shape[1]
    maps = empty_maps(count, channels, side, side)
    call(transforms_of(role).from_points, count, side, channels, points, maps)
    return maps


def _count_tiles(side: int) -> int:
    return len(range(0, side, TILE)) ** 2


@cache
def transforms_of(role: int) -> Any:
    """Load the C library that transforms the inputs, the kernels or the outputs."""
    matrix = _one_axis()[role].round(12)
    rows = ",".join("{" + ",".join(map(str, row)) + "}" for row in matrix)
    return library_of("winograd", MATRIX=rows, SPAN=matrix.shape[1], PADDING=int(role == INPUTS))
