"""The body of LeNet-5 or the 4-layer CNN as one chain of C kernels, and one node for autograd.

On so small a network, torch's bookkeeping for each layer costs more than the arithmetic.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, are_unhooked, run_kernel
from fedweave.models.kernels.compiler import library_of
from fedweave.models.kernels.geometry import is_plain_conv
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c

_FORWARD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * 5)
_BACKWARD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * 7)


class NativeChain(nn.Sequential):
    """Runs stages of a convolution, a pooling and a ReLU in C, and then dense layers with ReLUs.

    It holds the plain layers, and calls them instead if one has a hook or has been replaced.
    """

    _layers: tuple[nn.Module | None, ...] = ()
    _weighted: Sequence[Any] = ()

    def forward(self, maps: Tensor) -> Tensor:
        weights = [] if torch.compiler.is_compiling() else self.weights()
        if links := links_for(maps, weights):
            return run_kernel(partial(_in_c, links), _by_torch, maps, *weights)
        return super().forward(maps)  # type: ignore[no-any-return, no-untyped-call]

    def weights(self) -> list[Tensor]:
        """List each layer's weight and bias. Empty if the layers have to be called."""
        if (layers := tuple(self._modules.values())) != self._layers:
            self._layers, self._weighted = layers, _weighted_layers(list(self))
        if not are_unhooked(*self):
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


@dataclass(frozen=True)
class Link:
    """One layer's kernels, and the shape of its output for an image."""

    forward: Callable[..., int]
    backward: Callable[..., int]
    shape: tuple[int, ...]


class Pass:
    """Holds the memory of a chain's two passes over `count` images, and may be used again.

    It follows changes in place to those weights that are laid out for it.
    """

    def __init__(self, links: Sequence[Link], count: int, weights: Sequence[Tensor]) -> None:
        self._links, self._count = links, count
        self._weights = [_laid_out(each) for each in weights]
        self._sizes = [count * math.prod(link.shape) for link in links]
        # A layer keeps as much for its backward pass as it puts out.
        self._memory, at = self._allocate(self._sizes + self._sizes[:-1])
        self._kept, self._between = at[: len(links)], at[len(links) :]
        self._addresses = [each.data_ptr() for each in self._weights]

    def forward(self, maps: Tensor) -> Tensor:
        self._maps, own = channels_last(maps), self._addresses
        shape = self._count, *self._links[-1].shape
        output = maps.new_empty(shape) if len(shape) == 2 else empty_maps(*shape)
        flow = [self._maps.data_ptr(), *self._between, output.data_ptr()]
        for at, link in enumerate(self._links):
            weight, bias, kept = own[2 * at], own[2 * at + 1], self._kept[at]
            _check(link.forward(self._count, flow[at], weight, bias, flow[at + 1], kept))
        return output

    def backward(self, grads: Tensor, found: list[Tensor], grad_maps: Tensor | None = None) -> None:
        """Given the output's gradient, fill in those of the weights, and that of the maps."""
        _memory, between = self._allocate(self._sizes[:-1])
        grads, own = _laid_out(grads), [each.data_ptr() for each in found]
        first = None if grad_maps is None else grad_maps.data_ptr()
        flow, back = [self._maps.data_ptr(), *self._between], [first, *between, grads.data_ptr()]
        for at in reversed(range(len(self._links))):
            known = flow[at], self._addresses[2 * at], self._kept[at], back[at + 1]
            results = back[at], own[2 * at], own[2 * at + 1]
            _check(self._links[at].backward(self._count, *known, *results))

    def empty_gradients(self) -> list[Tensor]:
        return [torch.empty_like(each) for each in self._weights]

    def _allocate(self, sizes: list[int]) -> tuple[Tensor, list[int]]:
        """Make room for so many floats in each part, and return it with the parts' addresses."""
        *starts, total = accumulate((size + -size % CHANNEL_MULTIPLE for size in sizes), initial=0)
        memory = self._weights[0].new_empty(total)
        address = memory.data_ptr()
        return memory, [address + 4 * start for start in starts]


def links_for(maps: Tensor, weights: Sequence[Tensor]) -> tuple[Link, ...]:
    """Load the kernels for these shapes. Empty if torch has to do the work, or to refuse them."""
    suit = weights and suit_c(maps, *weights)
    return _compiled(maps.shape[1:], *(each.shape for each in weights)) if suit else ()


@cache
def _compiled(shape: tuple[int, ...], *weights: tuple[int, ...]) -> tuple[Link, ...]:
    links = []
    for at in range(0, len(weights), 2):
        (outputs, inputs, *window), bias = weights[at : at + 2]
        if inputs != shape[0] or bias != (outputs,):
            return ()
        if window:
            (_, height, width), side = shape, window[0]
            if min(height, width) <= side or window != [side, side]:
                return ()
            is_flat = at + 2 < len(weights) and len(weights[at + 2]) == 2
            sizes = {"CHANNELS": inputs, "HEIGHT": height, "WIDTH": width, "FILTERS": outputs}
            library = library_of("stage", **sizes, SIDE=side, FLAT=int(is_flat))
            shape = outputs, (height - side + 1) // 2, (width - side + 1) // 2
            shape = (math.prod(shape),) if is_flat else shape
        elif min(inputs, outputs) >= CHANNEL_MULTIPLE:
            library, shape = library_of("dense", INPUTS=inputs, OUTPUTS=outputs), (outputs,)
        else:
            return ()
        if not library:
            return ()
        functions = _FORWARD(("forward", library)), _BACKWARD(("backward", library))
        links.append(Link(*functions, shape))
    return tuple(links)


def _in_c(links: Sequence[Link], maps: Tensor, *weights: Tensor) -> tuple[Tensor, Pullback]:
    passes = Pass(links, maps.shape[0], weights)

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        found, grad_maps = passes.empty_gradients(), empty_maps(*maps.shape) if wanted[0] else None
        passes.backward(grads, found, grad_maps)
        return grad_maps, *found

    return passes.forward(maps), pullback


def is_laid_out(tensor: Tensor) -> bool:
    """Tell whether the kernels take this tensor as it is, and not a copy."""
    return _laid_out(tensor) is tensor


def _laid_out(tensor: Tensor) -> Tensor:
    return channels_last(tensor) if tensor.dim() == 4 else tensor.contiguous()


def _check(failed: int) -> None:
    if failed:
        raise MemoryError("There is no memory left for a layer.")


def _weighted_layers(layers: list[nn.Module]) -> list[nn.Module]:
    """Pick the convolutions and dense layers. Empty unless all layers are what C computes."""
    found: list[nn.Module] = []
    rest = [each for each in layers if type(each).forward is not nn.Identity.forward]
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
