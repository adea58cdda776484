"""Quicker ways for a CPU to compute the same convolutions on small images.

Outputs and gradients are those of the plain layers, within float tolerance, and the weights keep
their names and shapes. GPUs and bf16 keep torch's own kernels.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.compiler import compiler_obstacle
from fedweave.models.native import ConvPoolRelu, fits, library_for

LANES = 8  # floats in an AVX2 register, below which pooling is not vectorized
LARGEST_SMALL_MAP = 8
# With fewer, preparing the matrices costs more than they save.
FEWEST_CHANNELS = 64
FEWEST_IMAGES = 24
TILE = 4
# Small and well apart, for the least rounding error. Infinity is one more.
POINTS = (0, 1, -1, 2, -0.5)


def speed_up(network: nn.Module, native: bool = False) -> None:
    """For networks that call their layers only as they are nested, in each `Sequential`'s order."""
    for module in network.modules():
        if _is_plain(module):
            module.__class__ = SmallMapConv
    for sequence in (module for module in network.modules() if type(module) is nn.Sequential):
        if native:
            _fuse_natively(sequence)
        for (name, layer), (next_name, pool) in list(pairwise(sequence.named_children())):
            if type(pool) is not nn.MaxPool2d:
                continue
            if type(layer) is nn.ReLU:  # the two commute, and the ReLU has less to do afterwards
                sequence.add_module(name, pool)
                sequence.add_module(next_name, nn.ReLU())
            elif isinstance(layer, SmallMapConv):
                layer.__class__ = PoolingConv  # type: ignore[assignment]
                layer.pool = pool
                sequence.add_module(next_name, nn.Identity())


def runs_natively(network: nn.Module) -> bool:
    has_stages = any(isinstance(layer, NativeStage) for layer in network.modules())
    return has_stages and not compiler_obstacle()


def _fuse_natively(sequence: nn.Sequential) -> None:
    layers = list(sequence)
    for at, (conv, pool, relu) in enumerate(zip(layers, layers[1:], layers[2:], strict=False)):
        if isinstance(conv, SmallMapConv) and fits(conv, pool, relu):
            conv.__class__ = NativeStage  # type: ignore[assignment]
            sequence[at + 1] = sequence[at + 2] = nn.Identity()


class SmallMapConv(nn.Conv2d):
    """Runs as matrix products on maps so small that a direct convolution is mostly edges."""

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        if not _is_float32_on_cpu(maps) or max(height, width) > LARGEST_SMALL_MAP:
            return super().forward(maps)
        if count >= FEWEST_IMAGES and channels >= FEWEST_CHANNELS:
            form = self.kernel_size, self.stride, self.padding
            if form == ((3, 3), (1, 1), (1, 1)) and height == width and height % TILE == 0:
                return self._by_winograd(maps)
            if form == ((3, 3), (2, 2), (1, 1)):
                return self._by_patches(maps)
        return super().forward(maps)

    def _by_winograd(self, maps: Tensor) -> Tensor:
        """36 products per pair of channels for a 4×4 tile, in place of 144."""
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


class PoolingConv(nn.Conv2d):
    """A convolution and the max-pooling after it, on channels filled up to whole registers."""

    pool: nn.MaxPool2d

    def forward(self, maps: Tensor) -> Tensor:
        if not _is_float32_on_cpu(maps):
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


class NativeStage(nn.Conv2d):
    """A convolution with the 2×2 max-pooling and the ReLU after it, as one compiled function."""

    bias: Tensor

    def forward(self, maps: Tensor) -> Tensor:
        if _is_float32_on_cpu(maps) and (library := library_for(maps, self.weight)):
            return ConvPoolRelu.apply(maps, self.weight, self.bias, library)  # type: ignore[no-any-return]
        return functional.max_pool2d(super().forward(maps), 2).relu()


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and (
        (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )


def _is_float32_on_cpu(maps: Tensor) -> bool:
    # A compiler does better with the plain operation.
    eager = not torch.compiler.is_compiling()
    return (
        maps.is_cpu
        and maps.dtype == torch.float32
        and eager
        and not torch.is_autocast_enabled("cpu")
    )


def _by_position(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 3, 0, 1).flatten(0, 1).flatten(1)


@cache
def _winograd_transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices that take a map, and a kernel, to their values at the points, and products back.

    Multiplying polynomials is evaluating both, multiplying, and interpolating. Correlation is that
    transposed: the input goes through the interpolation, and the output through an evaluation.
    """
    span, starts = TILE + 2, range(0, side, TILE)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, True), np.eye(terms)[-1]])

    # Along one axis, as points × tiles × positions. The padding is the columns that are cut off.
    windows = np.stack([np.eye(span, side + 2, start)[:, 1:-1] for start in starts], axis=1)
    places = np.stack([np.eye(TILE, side, start) for start in starts], axis=1)
    inward = np.tensordot(np.linalg.inv(evaluation(span)).T, windows, 1)
    outward = np.tensordot(evaluation(TILE), places, 1)

    def on_both_axes(matrix: np.ndarray) -> Tensor:
        both = np.einsum("pty,qux->pqtuyx", matrix, matrix).reshape(-1, matrix.shape[-1] ** 2)
        return torch.tensor(both.round(12), dtype=torch.float32)

    return on_both_axes(inward), on_both_axes(evaluation(3)[:, None]), on_both_axes(outward).T


@cache
def _patch_positions(height: int, width: int) -> Tensor:
    """For each output of a 3×3 kernel at stride 2, its nine inputs. Padding is one more row."""
    numbered = torch.arange(height * width).view(height, width)
    padded = functional.pad(numbered, (1, 1, 1, 1), value=height * width)
    return padded.unfold(0, 3, 2).unfold(1, 3, 2).contiguous()
