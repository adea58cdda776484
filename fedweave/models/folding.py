"""Runs convolutions on tiny maps as dense layers.

At 32×32, ResNet18's last stages work on 2×2 and 1×1 maps, where most taps of a 3×3 kernel meet
only padding. Taps that never meet a pixel are left out of the folded layer, so they are not
trained, decayed, sent or mixed. `unfold` puts them back, unchanged, when a model is saved.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.tensors import Tensors

LARGEST_FOLDED_MAP = 4  # positions; beyond it the dense layer does more work than the convolution


class FoldedConv(nn.Module):
    """Equals `conv` on inputs of the given size. `weight` is outputs × live taps × inputs."""

    def __init__(self, conv: nn.Conv2d, size: tuple[int, int]) -> None:
        super().__init__()
        ys, xs = (_taps_by_position(conv, axis, size[axis]) for axis in (0, 1))
        self.input_size, self.output_size = size, (len(ys), len(xs))
        # For each output position, the tap that meets each input position.
        meetings = [
            [y * conv.kernel_size[1] + x for y, x in product(along_y, along_x)]
            for along_y, along_x in product(ys, xs)
        ]
        self.live_taps = sorted({tap for taps in meetings for tap in taps})
        order = [self.live_taps.index(tap) for taps in meetings for tap in taps]
        self.order: Tensor
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.picks: Tensor
        self.register_buffer("picks", functional.one_hot(self.order).float(), persistent=False)
        self.weight = nn.Parameter(_by_tap(conv.weight.detach())[:, self.live_taps].contiguous())
        self.bias = conv.bias

    def forward(self, maps: Tensor) -> Tensor:
        return self.as_dense(maps, self.weight, self.bias)

    def as_dense(self, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        flat = maps.permute(0, 2, 3, 1).flatten(1)
        if self.output_size == (1, 1):
            return functional.linear(flat, weight.flatten(1), bias)[..., None, None]
        dense = self._taps_in_order(weight).view(-1, flat.shape[1])
        result = functional.linear(flat, dense).view(len(maps), -1, *self.output_size)
        if bias is not None:
            result = result + bias[:, None, None]
        # Channels-last, in the way that `torch.vmap` supports.
        return result if result.is_mps else result.movedim(1, 3).contiguous().movedim(3, 1)

    def _taps_in_order(self, weight: Tensor) -> Tensor:
        if weight.is_cpu:
            return weight.index_select(1, self.order)
        # A GPU would add up that selection's gradients in a different order each time.
        return self.picks.expand(len(weight), -1, -1).bmm(weight)

    def unfold(self, folded: Tensor, original: Tensor) -> Tensor:
        """The whole kernel: live taps from `folded`, the others from `original`."""
        kernel = _by_tap(original).clone()
        kernel[:, self.live_taps] = folded
        return kernel.transpose(1, 2).reshape(original.shape)


def fold(module: nn.Module, sample: Tensor) -> None:
    """Replace every convolution that meets a tiny map when `module` is given `sample`."""
    sizes: dict[nn.Module, set[tuple[int, int]]] = {}

    def note_size(conv: nn.Module, inputs: Any) -> None:
        sizes.setdefault(conv, set()).add(tuple(inputs[0].shape[-2:]))

    convs = {name: layer for name, layer in module.named_modules() if type(layer) is nn.Conv2d}
    hooks = [conv.register_forward_pre_hook(note_size) for conv in convs.values()]
    with torch.no_grad():
        module.eval()(sample)
    for hook in hooks:
        hook.remove()
    for name, conv in convs.items():
        if len(sizes.get(conv, ())) == 1 and _is_foldable(conv, size := sizes[conv].pop()):
            module.set_submodule(name, FoldedConv(conv, size))


def unfold(module: nn.Module, folded: Tensors, original: Tensors) -> Tensors:
    """Weights of the folded `module`, in the shapes that `original` had before folding."""
    kernels = {
        f"{name}.weight": layer.unfold(folded[f"{name}.weight"], original[f"{name}.weight"])
        for name, layer in module.named_modules()
        if isinstance(layer, FoldedConv)
    }
    return folded | kernels


def _is_foldable(conv: nn.Conv2d, size: tuple[int, int]) -> bool:
    plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    if not plain or isinstance(conv.padding, str) or size[0] * size[1] > LARGEST_FOLDED_MAP:
        return False
    # A dense layer needs every output to see every input.
    return all(
        0 <= tap < conv.kernel_size[axis]
        for axis in (0, 1)
        for taps in _taps_by_position(conv, axis, size[axis])
        for tap in taps
    )


def _taps_by_position(conv: nn.Conv2d, axis: int, length: int) -> list[list[int]]:
    """Along one axis: for each output, the kernel index that would meet each input."""
    padding, stride = int(conv.padding[axis]), conv.stride[axis]
    outputs = (length + 2 * padding - conv.kernel_size[axis]) // stride + 1
    return [[at + padding - out * stride for at in range(length)] for out in range(outputs)]


def _by_tap(kernel: Tensor) -> Tensor:
    return kernel.flatten(2).transpose(1, 2)
