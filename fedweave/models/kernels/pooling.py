"""The max-pooling of ResNet18 and SqueezeNet in C, and their averaging."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.geometry import Size
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c


class NativePool(nn.MaxPool2d):
    """Runs a 3×3 max-pooling at stride 2 in C."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.has_usual_window() and suit_c(maps) and maps.shape[1] % CHANNEL_MULTIPLE == 0:
            return run_kernel(self._in_c, self.by_torch, maps)
        return self.by_torch(maps)

    def by_torch(self, maps: Tensor) -> Tensor:
        return super().forward(maps)  # type: ignore[no-any-return]

    def shape_for(self, size: Size) -> Tensor:
        """Build the C source's `Shape`. Torch works out the pooled size, or refuses the maps."""
        return _shape(size, self.padding, self.ceil_mode)

    def has_usual_window(self) -> bool:
        return (self.kernel_size, self.stride, self.dilation) == (3, 2, 1)

    def _in_c(self, maps: Tensor) -> tuple[Tensor, Pullback]:
        size = maps.shape
        shape = self.shape_for(size)
        count, channels, _, _, rows, columns, _ = shape.tolist()
        pooled = empty_maps(count, channels, rows, columns)
        argmax = torch.empty_like(pooled, dtype=torch.int32)
        call(library_of("pooling").forward, shape, channels_last(maps), pooled, argmax)

        def pullback(grads: Tensor, _: object) -> list[Tensor]:
            grad_maps = empty_maps(*size)
            call(library_of("pooling").backward, shape, channels_last(grads), argmax, grad_maps)
            return [grad_maps]

        return pooled, pullback


class SparingAverage(nn.AdaptiveAvgPool2d):
    """Hands on maps that have the wanted size already."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps if maps.shape[-2:] == self.output_size else super().forward(maps)


@cache
def _shape(size: Size, padding: int, ceil_mode: bool) -> Tensor:
    pooled = functional.max_pool2d(torch.zeros(1, *size[2:]), 3, 2, padding, 1, ceil_mode)
    return torch.tensor([*size, *pooled.shape[1:], padding], device="cpu")
