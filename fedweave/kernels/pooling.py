"""The max-pooling of ResNet18 and SqueezeNet in C."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.kernels.c.pooling import SOURCE
from fedweave.kernels.compiler import call, library_of
from fedweave.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c


class NativePool(nn.MaxPool2d):
    def forward(self, maps: Tensor) -> Tensor:
        form = self.kernel_size, self.stride, self.dilation, self.return_indices
        if form == (3, 2, 1, False) and suit_c(maps) and maps.shape[1] % CHANNEL_MULTIPLE == 0:
            return Pool.apply(maps, _shape(maps.shape, self.padding, self.ceil_mode))  # type: ignore[no-any-return]
        return super().forward(maps)  # type: ignore[no-any-return]


def library() -> Any:
    return library_of(SOURCE)


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, shape: Tensor) -> Tensor:
        count, channels, _, _, rows, columns, _ = shape.tolist()
        pooled = empty_maps(count, channels, rows, columns)
        winners = torch.empty_like(pooled, dtype=torch.int32)
        ctx.shape, ctx.size = shape, maps.shape
        call(library().forward, shape, channels_last(maps), pooled, winners)
        ctx.save_for_backward(winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        (winners,), of_maps = ctx.saved_tensors, empty_maps(*ctx.size)
        if torch.is_grad_enabled():  # for a second derivative
            places = winners.flatten(2).long()
            flat = of_maps.zero_().flatten(2).scatter_add(2, places, slopes.flatten(2))
            return flat.view(ctx.size), None
        call(library().backward, ctx.shape, channels_last(slopes), winners, of_maps)
        return of_maps, None


@cache
def _shape(size: torch.Size, padding: int, ceil_mode: bool) -> Tensor:
    """The C source's `Shape`. Torch works out the pooled size, or refuses the maps."""
    pooled = functional.max_pool2d(torch.zeros(1, *size[2:]), 3, 2, padding, 1, ceil_mode)
    return torch.tensor([*size, *pooled.shape[1:], padding], device="cpu")
