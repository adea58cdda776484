"""SqueezeNet's sequence of layers, in which each pooling is fused with what comes before it."""

from torch import Tensor, nn

from fedweave.models.kernels.autograd import are_unhooked
from fedweave.models.kernels.fire import NativeFire
from fedweave.models.kernels.pooling import NativePool
from fedweave.models.kernels.stem import NativeStem


class FusingSequence(nn.Sequential):
    """Holds the layers as they were, so that it can be sliced and hooked like any other."""

    def forward(self, maps: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            maps, done = _fused(layers, maps) or (layers[0](maps), 1)
            del layers[:done]
        return maps


def _fused(layers: list[nn.Module], maps: Tensor) -> tuple[Tensor, int] | None:
    """Run the first few layers at once, and count them. None if they do not allow it."""
    first: NativeStem | NativeFire
    match layers:
        case [NativeStem() as first, NativePool() as pool, nn.ReLU(), *_]:
            count = 3
        case [NativeFire() as first, NativePool() as pool, *_]:
            count = 2
        case _:
            return None
    is_allowed = pool.has_usual_window() and are_unhooked(*layers[:count])
    outputs = first.fused(maps, pool) if is_allowed else None
    return None if outputs is None else (outputs, count)
