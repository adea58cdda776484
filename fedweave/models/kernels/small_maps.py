"""Convolutions on small maps, rewritten in those of torch's operations that suit a CPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.geometry import Size
from fedweave.models.kernels.operands import is_float32_on_cpu

LANES = 8  # floats in an AVX2 register, below which pooling is not vectorized
MAX_SIDE = 8  # of a small map
# With fewer, preparing the matrices costs more than they save.
MIN_CHANNELS = 64
MIN_IMAGES = 24


class StandInConv(nn.Conv2d):
    """A convolution that takes the place of `conv`, and shares its parameters."""

    def __init__(self, conv: nn.Conv2d) -> None:
        window: tuple[Any, Any, Any] = conv.kernel_size, conv.stride, conv.padding
        super().__init__(conv.in_channels, conv.out_channels, *window, device="meta")
        self.weight, self.bias = conv.weight, conv.bias


class SmallMapConv(StandInConv):
    """Runs a strided 3×3 convolution as one matrix product, on maps that are mostly edges."""

    def forward(self, maps: Tensor) -> Tensor:
        is_small = is_float32_on_cpu(maps) and max(maps.shape[2:]) <= MAX_SIDE
        if is_small and self._suits_products(maps.shape, stride=2):
            return self._by_patches(maps)
        return super().forward(maps)

    def _suits_products(self, shape: Size, stride: int) -> bool:
        fits = (self.kernel_size, self.stride, self.padding) == ((3, 3), (stride, stride), (1, 1))
        return fits and shape[0] >= MIN_IMAGES and shape[1] >= MIN_CHANNELS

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


@cache
def _patch_positions(height: int, width: int) -> Tensor:
    """Number the nine inputs of each output of a 3×3 kernel at stride 2. Padding comes last."""
    numbered = torch.arange(height * width).view(height, width)
    padded = functional.pad(numbered, (1, 1, 1, 1), value=height * width)
    return padded.unfold(0, 3, 2).unfold(1, 3, 2).contiguous()
