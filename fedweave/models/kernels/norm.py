"""BatchNorm in C, and ResNet18's blocks, in which it takes the shortcut and the ReLU along."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, are_unhooked, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, suit_c


class NativeNorm(nn.BatchNorm2d):
    """Takes over the tensors of `norm`, and runs in C while it trains."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(norm), _parameters={**norm._parameters}, _buffers={**norm._buffers})

    def forward(self, maps: Tensor) -> Tensor:
        return self.fused(maps, False) if self.can_fuse(maps) else super().forward(maps)

    def can_fuse(self, maps: Tensor, *shortcut: Tensor) -> bool:
        vectors: list[Any] = [self.weight, self.bias, self.running_mean, self.running_var]
        return (
            self.training
            and self.track_running_stats
            and self.momentum is not None
            and all(each is not None for each in (*vectors, self.num_batches_tracked))
            and suit_c(maps, *vectors, *shortcut)
            and (channels := maps.shape[1]) % CHANNEL_MULTIPLE == 0
            and maps.numel() > channels  # torch refuses a single value
            and all(each.shape == (channels,) and each.is_contiguous() for each in vectors)
            and all(each.shape == maps.shape for each in shortcut)
        )

    def fused(self, maps: Tensor, has_relu: bool, *shortcut: Tensor) -> Tensor:
        """Normalize, add the shortcut if there is one, and apply a ReLU if asked to."""
        ways = partial(self._in_c, has_relu), partial(self._by_torch, has_relu)
        return run_kernel(*ways, maps, self.weight, self.bias, *shortcut, reads_output=has_relu)

    def _in_c(
        self, has_relu: bool, maps: Tensor, weight: Tensor, bias: Tensor, *shortcut: Tensor
    ) -> tuple[Tensor, Pullback]:
        maps, channels, library = channels_last(maps), maps.shape[1], library_of("norm")
        size, settings = (maps.numel() // channels, channels), _settings(self.momentum, self.eps)
        inputs = maps, weight, bias, channels_last(*shortcut) if shortcut else None
        running = self.running_mean, self.running_var, self.num_batches_tracked
        statistics, outputs = maps.new_empty(2 * channels), torch.empty_like(maps)
        call(library.forward, *size, has_relu, settings, *inputs, *running, statistics, outputs)
        activated, has_shortcut = outputs if has_relu else None, bool(shortcut)

        def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
            results = [*map(torch.empty_like, (maps, weight, bias))]
            of_shortcut = torch.empty_like(maps) if has_shortcut else None
            operands = maps, weight, statistics, activated, channels_last(grads)
            call(library.backward, *size, *operands, *results, of_shortcut)
            return (*results, of_shortcut)[: len(wanted)]

        return outputs, pullback

    def _by_torch(
        self, has_relu: bool, maps: Tensor, weight: Tensor, bias: Tensor, *shortcut: Tensor
    ) -> Tensor:
        normalized = functional.batch_norm(maps, None, None, weight, bias, True, eps=self.eps)
        total = sum(shortcut, normalized)
        return total.relu() if has_relu else total


class NativeBlock(nn.Module):
    """Takes over the layers of torchvision's `BasicBlock`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.conv1: Any = block.conv1
        self.bn1: Any = block.bn1
        self.relu: Any = block.relu
        self.conv2: Any = block.conv2
        self.bn2: Any = block.bn2
        self.downsample: Any = block.downsample

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.conv2(self._activated(self.bn1, self.conv1(maps)))
        shortcut = maps if self.downsample is None else self.downsample(maps)
        return self._activated(self.bn2, inner, shortcut)  # type: ignore[no-any-return]

    def _activated(self, norm: Any, maps: Tensor, *shortcut: Tensor) -> Any:
        relu = self.relu
        is_stock = type(norm) is NativeNorm and type(relu) is nn.ReLU
        if is_stock and norm.can_fuse(maps, *shortcut) and are_unhooked(norm, relu):
            return norm.fused(maps, True, *shortcut)
        normalized = norm(maps)
        return relu(normalized.add_(*shortcut) if shortcut else normalized)


@cache
def _settings(momentum: float, epsilon: float) -> Tensor:
    return torch.tensor([momentum, epsilon], dtype=torch.float32, device="cpu")
