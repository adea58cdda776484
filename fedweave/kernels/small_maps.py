"""Convolutions on small maps, rewritten in those of torch's operations that suit a CPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.kernels.operands import is_float32_on_cpu
from fedweave.kernels.winograd import TILE, one_axis

LANES = 8  # floats in an AVX2 register, below which pooling is not vectorized
MAX_SIDE = 8  # of a small map
# With fewer, preparing the matrices costs more than they save.
MIN_CHANNELS = 64
MIN_IMAGES = 24


class StandInConv(nn.Conv2d):
    """Has the form of `conv`, and its very parameters."""

    def __init__(self, conv: nn.Conv2d) -> None:
        form: tuple[Any, Any, Any] = conv.kernel_size, conv.stride, conv.padding
        super().__init__(conv.in_channels, conv.out_channels, *form, device="meta")
        self.weight, self.bias = conv.weight, conv.bias


class SmallMapConv(StandInConv):
    """Runs as matrix products on maps so small that a direct convolution is mostly edges."""

    def __init__(self, conv: nn.Conv2d, winograd: bool) -> None:
        super().__init__(conv)
        self.winograd = winograd

    def forward(self, maps: Tensor) -> Tensor:
        if is_float32_on_cpu(maps) and max(maps.shape[2:]) <= MAX_SIDE:
            if self.suits_winograd(maps) and maps.shape[2] % TILE == 0:
                return self._by_winograd(maps)
            if self._suits_products(maps, stride=2):
                return self._by_patches(maps)
        return super().forward(maps)

    def suits_winograd(self, maps: Tensor) -> bool:
        _, _, height, width = maps.shape
        return self.winograd and height == width >= TILE and self._suits_products(maps, stride=1)

    def _suits_products(self, maps: Tensor, stride: int) -> bool:
        fits = (self.kernel_size, self.stride, self.padding) == ((3, 3), (stride, stride), (1, 1))
        return fits and maps.shape[0] >= MIN_IMAGES and maps.shape[1] >= MIN_CHANNELS

    def _by_winograd(self, maps: Tensor) -> Tensor:
        count, channels, side, _ = maps.shape
        of_maps, of_kernels, back = _winograd_transforms(side)
        points = len(of_kernels)
        tiles = (of_maps @ _by_position(maps)).view(points, -1, channels)
        kernels = (of_kernels @ _by_position(self.weight)).view(points, -1, channels)
        products = (tiles @ kernels.mT).view(len(of_maps), -1)
        result = (back @ products).view(side, side, count, -1)
        if self.bias is not None:
            result = result + self.bias
        return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)

    def _by_patches(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        positions = _patch_positions(height, width)
        padded = functional.pad(maps.permute(0, 2, 3, 1).flatten(1, 2), (0, 0, 0, 1))
        patches = padded.index_select(1, positions.flatten()).view(-1, 9 * channels)
        result = functional.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)
        return result.view(count, *positions.shape[:2], -1).permute(0, 3, 1, 2)


class PoolingConv(StandInConv):
    """A convolution and the max-pooling after it, on channels filled up to whole registers."""

    def __init__(self, conv: nn.Conv2d, pool: nn.MaxPool2d) -> None:
        super().__init__(conv)
        self.pool = pool

    def forward(self, maps: Tensor) -> Tensor:
        if not is_float32_on_cpu(maps):
            return self.pool.forward(super().forward(maps))  # type: ignore[no-any-return]
        weight = self.weight
        if spare := -self.out_channels % LANES:
            weight = functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, spare))
        pooled: Tensor = self.pool(functional.conv2d(maps, weight, None, self.stride, self.padding))
        # Cut with the channels last, so that the gradient comes back laid out that way too.
        pixels = pooled.permute(0, 2, 3, 1)[..., : self.out_channels]
        if self.bias is not None:
            pixels = pixels + self.bias  # it commutes with the maximum
        return pixels.permute(0, 3, 1, 2)


def _by_position(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 3, 0, 1).flatten(0, 1).flatten(1)


@cache
def _winograd_transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices that take a map, and a kernel, to their values at the points, and products back."""
    of_inputs, of_kernels, of_outputs = one_axis()
    starts = range(0, side, TILE)
    # Along one axis, as points × tiles × positions. The padding is the columns that are cut off.
    windows = np.stack([np.eye(TILE + 2, side + 2, start)[:, 1:-1] for start in starts], axis=1)
    places = np.stack([np.eye(TILE, side, start) for start in starts], axis=1)
    inward, outward = np.tensordot(of_inputs, windows, 1), np.tensordot(of_outputs, places, 1)

    def on_both_axes(matrix: np.ndarray) -> Tensor:
        both = np.einsum("pty,qux->pqtuyx", matrix, matrix).reshape(-1, matrix.shape[-1] ** 2)
        return torch.tensor(both.round(12), dtype=torch.float32)

    return on_both_axes(inward), on_both_axes(of_kernels[:, None]), on_both_axes(outward).T


@cache
def _patch_positions(height: int, width: int) -> Tensor:
    """For each output of a 3×3 kernel at stride 2, its nine inputs. Padding is one more row."""
    numbered = torch.arange(height * width).view(height, width)
    padded = functional.pad(numbered, (1, 1, 1, 1), value=height * width)
    return padded.unfold(0, 3, 2).unfold(1, 3, 2).contiguous()
