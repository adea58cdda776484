"""SqueezeNet's sequence of layers, which runs as few functions in C as its hooks allow."""

from torch import Tensor, nn

from fedweave.models.kernels.autograd import are_unhooked
from fedweave.models.kernels.fire import Link, NativeFire, run_fires
from fedweave.models.kernels.operands import suit_c
from fedweave.models.kernels.pooling import NativePool
from fedweave.models.kernels.stem import NativeStem

Progress = tuple[Tensor, int]  # the output of the first few layers, and their number


class FusingSequence(nn.Sequential):
    """Holds the layers as they were, so that it can be sliced and hooked like any other."""

    def forward(self, maps: Tensor) -> Tensor:
        if not suit_c(maps):
            return super().forward(maps)  # type: ignore[no-any-return, no-untyped-call]
        layers = list(self)
        while layers:
            maps, done = _stem(layers, maps) or _fires(layers, maps) or (layers[0](maps), 1)
            del layers[:done]
        return maps


def _stem(layers: list[nn.Module], images: Tensor) -> Progress | None:
    match layers[:3]:
        case [NativeStem() as stem, NativePool() as pool, nn.ReLU() as relu]:
            if are_unhooked(stem, pool, relu) and (maps := stem.fused(images, pool)) is not None:
                return maps, 3
    return None


def _fires(layers: list[nn.Module], maps: Tensor) -> Progress | None:
    links: list[Link] = []
    done = 0
    while done < len(layers) and type(fire := layers[done]) is NativeFire and are_unhooked(fire):
        shape, link = links[-1].plan.output_shape if links else maps.shape, None
        for after in layers[done + 1 : done + 2]:
            if type(after) is NativePool and are_unhooked(after):
                link = fire.link_for(maps, shape, after)
        if not (link := link or fire.link_for(maps, shape)):
            break
        links.append(link)
        done += 2 if link.pool else 1
    return (run_fires(links, maps), done) if links else None
