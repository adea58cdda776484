"""Puts the quicker layers into a network.

Outputs and gradients are those of the plain layers, within float tolerance, and the weights keep
their names and shapes.
"""

from itertools import pairwise

from torch import nn

from fedweave.kernels import pooling, products, winograd
from fedweave.kernels.compiler import compiler_obstacle
from fedweave.kernels.convolution import NativeConv, NativeFoldedConv
from fedweave.kernels.pooling import NativePool
from fedweave.kernels.small_maps import PoolingConv, SmallMapConv
from fedweave.kernels.stage import NativeStage, fits
from fedweave.models.folding import FoldedConv

IN_C: dict[type[nn.Module], type[nn.Module]] = {
    SmallMapConv: NativeConv,
    FoldedConv: NativeFoldedConv,
    nn.MaxPool2d: NativePool,
}


def speed_up(network: nn.Module, native: bool | str = False) -> None:
    """For networks that call their layers only as they are nested, in each `Sequential`'s order."""
    for module in network.modules():
        if _is_plain(module):
            module.__class__ = SmallMapConv
    for sequence in (module for module in network.modules() if type(module) is nn.Sequential):
        if native:
            _fuse_stages(sequence)
        _pool_early(sequence)
    if native == "all" and _can_build_all():
        for module in list(network.modules()):
            module.__class__ = IN_C.get(type(module), type(module))
            if type(module).__name__ == "ResNet":  # whose pooling commutes with its ReLU too
                module.relu, module.maxpool = module.maxpool, module.relu


def runs_natively(network: nn.Module) -> bool:
    in_c = any(type(layer) in (NativeStage, *IN_C.values()) for layer in network.modules())
    return in_c and not compiler_obstacle()


def _can_build_all() -> bool:
    return all([products.library(), pooling.library(), *map(winograd.library, products.ROLES)])


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and (
        (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )


def _fuse_stages(sequence: nn.Sequential) -> None:
    layers = list(sequence)
    for at, (conv, pool, relu) in enumerate(zip(layers, layers[1:], layers[2:], strict=False)):
        if isinstance(conv, SmallMapConv) and fits(conv, pool, relu):
            conv.__class__ = NativeStage  # type: ignore[assignment]
            sequence[at + 1] = sequence[at + 2] = nn.Identity()


def _pool_early(sequence: nn.Sequential) -> None:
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
