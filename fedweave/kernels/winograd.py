"""Winograd's method: 36 products per pair of channels for a 4×4 tile, in place of 144."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.kernels.c.winograd import SOURCE
from fedweave.kernels.compiler import call, library_of
from fedweave.kernels.operands import channels_last, empty_maps
from fedweave.kernels.products import INPUTS, KERNELS, OUTPUTS, Meetings, convolve

TILE = 4
SPAN = TILE + 2
# Small and well apart, for the least rounding error. Infinity is one more.
POINTS = (0, 1, -1, 2, -0.5)
POINT_BY_POINT = Meetings([(SPAN, SPAN)] * 3, [(point,) * 3 for point in range(SPAN**2)])


def one_axis() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points × positions, for a tile's inputs, for a kernel, and for its outputs.

    Multiplying polynomials is evaluating both, multiplying, and interpolating. Correlation is that
    transposed: the input goes through the interpolation, and the output through an evaluation.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(SPAN)).T, evaluation(3), evaluation(TILE)


def by_winograd(maps: Tensor, kernels: Tensor) -> Tensor:
    """In C, for square maps and 3×3 kernels with stride and padding 1."""
    side = maps.shape[2]
    tiles = Transform.apply(maps, INPUTS, side, True)
    products = convolve(POINT_BY_POINT, tiles, Transform.apply(kernels, KERNELS, 3, True))
    return Transform.apply(products, OUTPUTS, side, False)  # type: ignore[no-any-return]


class Transform(torch.autograd.Function):
    """From maps of this side to their tiles' points, or the transpose of that."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, role: int, side: int, to_points: bool) -> Tensor:
        ctx.transpose = role, side, not to_points
        count, channels, *_ = values.shape
        tiles, built = len(range(0, side, TILE)) ** 2, library(role)
        if to_points:
            function, result = built.to_points, empty_maps(count * tiles, channels, SPAN, SPAN)
        else:
            count //= tiles
            function, result = built.from_points, empty_maps(count, channels, side, side)
        call(function, count, side, channels, channels_last(values), result)
        return result

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None, None]:
        return Transform.apply(slopes, *ctx.transpose), None, None, None


@cache
def library(role: int) -> Any:
    matrix = one_axis()[role].round(12)
    rows = ",".join("{" + ",".join(map(str, row)) + "}" for row in matrix)
    return library_of(SOURCE, MATRIX=rows, SPAN=matrix.shape[1], PADDING=int(role == INPUTS))
