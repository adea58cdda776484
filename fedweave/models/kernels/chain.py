"""The body of LeNet-5 or the 4-layer CNN as one chain of C kernels, and one node for autograd.

On so small a network, torch's bookkeeping for each layer costs more than the arithmetic.
"""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, run_kernel
from fedweave.models.kernels.compiler import library_of
from fedweave.models.kernels.geometry import is_plain_conv
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c

_Function = Any
_FORWARD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * 5)
_BACKWARD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * 7)


class NativeChain(nn.Sequential):
    """Runs stages of a convolution, a pooling and a ReLU in C, and then dense layers with ReLUs.

    It holds the plain layers, and calls them instead if one has a hook or has been replaced.
    """

    _layers: tuple[nn.Module | None, ...] = ()
    _weighted: Sequence[nn.Module] = ()

    def forward(self, maps: Tensor) -> Tensor:
        weights = self.weights()
        if weights and suit_c(maps, *weights) and (kernels := kernels_for(maps, weights)):
            return run_kernel(kernels, _by_torch, maps, *weights)
        return super().forward(maps)  # type: ignore[no-any-return]

    def weights(self) -> list[Tensor]:
        """List each layer's weight and bias. Empty if the layers have to be called."""
        if (layers := tuple(self._modules.values())) != self._layers:
            self._layers, self._weighted = layers, _weighted_layers(list(self))
        if has_hooks(*self):
            return []
        return [each for layer in self._weighted for each in (layer.weight, layer.bias)]


def chained(network: nn.Module) -> nn.Module | None:
    """Make a chain of a network's body, or of a lone sequence. None if C cannot compute it."""
    body = getattr(network, "body", network)
    if type(body) not in (nn.Sequential, NativeChain) or not _weighted_layers([*body.children()]):
        return None
    chain = NativeChain()
    vars(chain).update(vars(body))  # its layers and its hooks
    if body is network:
        return chain
    network.body = chain
    return network


def has_hooks(*layers: nn.Module) -> bool:
    """Tell whether calling one of these layers would do more than its `forward`."""
    return bool(nn.modules.module._has_any_global_hook()) or any(
        each._forward_hooks
        or each._forward_pre_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        or "forward" in vars(each)
        for each in layers
    )


@dataclass(frozen=True)
class _Link:
    forward: _Function
    backward: _Function
    start: int  # of its results among an image's, in bytes
    size: int  # of its outputs for an image, in bytes; it keeps as many for the backward pass


@dataclass(frozen=True)
class Kernels:
    """Computes a chain on maps and weights of the shapes that it was compiled for."""

    links: tuple[_Link, ...]
    shape: tuple[int, ...]  # of an image's output

    def __call__(self, maps: Tensor, *weights: Tensor) -> tuple[Tensor, Pullback]:
        count, last = maps.shape[0], self.links[-1]
        maps, *laid_out = (
            channels_last(each) if each.dim() == 4 else each.contiguous()
            for each in (maps, *weights)
        )
        # One allocation holds all that passes between the layers, which go by its addresses.
        results = maps.new_empty(count * (last.start + last.size) // maps.itemsize)
        shape = count, *self.shape
        output = maps.new_empty(shape) if len(shape) == 2 else empty_maps(*shape)
        kept = [results.data_ptr() + count * link.start for link in self.links]
        inputs = [maps.data_ptr()]
        inputs += [at + count * link.size for at, link in zip(kept, self.links, strict=True)]
        inputs[-1] = output.data_ptr()
        for at, link in enumerate(self.links):
            weight, bias = laid_out[2 * at].data_ptr(), laid_out[2 * at + 1].data_ptr()
            _check(link.forward(count, inputs[at], weight, bias, inputs[at + 1], kept[at]))

        def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
            grads = grads.contiguous() if len(shape) == 2 else channels_last(grads)
            grad_maps = torch.empty_like(maps) if wanted[0] else None
            found = [torch.empty_like(each) for each in laid_out]
            between = torch.empty_like(results)
            moved = between.data_ptr() - results.data_ptr()
            flows = [None if grad_maps is None else grad_maps.data_ptr()]
            flows += [*(each + moved for each in inputs[1:-1]), grads.data_ptr()]
            for at in reversed(range(len(self.links))):
                known = inputs[at], laid_out[2 * at].data_ptr(), kept[at], flows[at + 1]
                own = found[2 * at].data_ptr(), found[2 * at + 1].data_ptr()
                _check(self.links[at].backward(count, *known, flows[at], *own))
            return grad_maps, *found

        return output, pullback


def kernels_for(maps: Tensor, weights: Sequence[Tensor]) -> Kernels | None:
    """Load the kernels for these shapes. None if torch has to do the work, or to refuse them."""
    return _compiled(maps.shape[1:], *(each.shape for each in weights))


@cache
def _compiled(shape: tuple[int, ...], *weights: tuple[int, ...]) -> Kernels | None:
    links, start = [], 0
    for at in range(0, len(weights), 2):
        (outputs, inputs, *window), bias = weights[at : at + 2]
        if inputs != shape[0] or bias != (outputs,):
            return None
        if window:
            (_, height, width), side = shape, window[0]
            if min(height, width) <= side or window != [side, side]:
                return None
            is_flat = at + 2 < len(weights) and len(weights[at + 2]) == 2
            sizes = {"CHANNELS": inputs, "HEIGHT": height, "WIDTH": width, "FILTERS": outputs}
            library = library_of("stage", **sizes, SIDE=side, FLAT=int(is_flat))
            shape = outputs, (height - side + 1) // 2, (width - side + 1) // 2
            shape = (math.prod(shape),) if is_flat else shape
        elif min(inputs, outputs) >= CHANNEL_MULTIPLE:
            library, shape = library_of("dense", INPUTS=inputs, OUTPUTS=outputs), (outputs,)
        else:
            return None
        if not library:
            return None
        size = 4 * math.prod(shape)
        functions = _FORWARD(("forward", library)), _BACKWARD(("backward", library))
        links.append(_Link(*functions, start, size))
        start += 2 * size
    return Kernels(tuple(links), shape)


def _check(failed: int) -> None:
    if failed:
        raise MemoryError("There is no memory left for a layer.")


def _weighted_layers(layers: list[nn.Module]) -> list[nn.Module]:
    """Pick the convolutions and dense layers. Empty unless all layers are what C computes."""
    found, rest = [], [each for each in layers if type(each).forward is not nn.Identity.forward]
    while len(rest) >= 3 and _is_stage(*rest[:3]):
        found, rest = [*found, rest[0]], rest[3:]
    if found and len(rest) >= 3 and _is_flattening(rest[0]):
        rest = rest[1:]
        while len(rest) >= 2 and _is_dense(*rest[:2]):
            found, rest = [*found, rest[0]], rest[2:]
    return [] if rest else found


def _is_stage(conv: nn.Module, pool: nn.Module, relu: nn.Module) -> bool:
    return (
        is_plain_conv(conv)
        and (conv.stride, conv.padding) == ((1, 1), (0, 0))
        and conv.kernel_size[0] == conv.kernel_size[1]
        and conv.bias is not None
        and type(pool) is nn.MaxPool2d
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (2, 2, 0, 1)
        and not pool.ceil_mode
        and type(relu) is nn.ReLU
    )


def _is_flattening(layer: nn.Module) -> bool:
    return type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)


def _is_dense(layer: nn.Module, relu: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.bias is not None and type(relu) is nn.ReLU


def _by_torch(maps: Tensor, *weights: Tensor) -> Tensor:
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        if weight.dim() == 2:
            maps = functional.linear(maps.flatten(1), weight, bias).relu()
        else:
            maps = functional.max_pool2d(functional.conv2d(maps, weight, bias), 2).relu()
    return maps
