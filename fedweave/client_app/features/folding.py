"""Folds each BatchNorm of a frozen body into the convolution before it."""

from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fedweave.models.copying import copy_of
from fedweave.models.network import Network

TOLERANCE = 1e-4  # of the largest feature


def folded_body(network: Network, images: Tensor) -> nn.Module:
    """Return a folded copy of the body, or the body itself unless both agree on `images`.

    They do not agree if, say, a shortcut also takes a convolution's output.
    """
    body = network.body
    expected, pairs = _watch(body, images)
    if not pairs:
        return body
    with suppress(Exception):  # it is not our code, and may need the layers that are gone
        twin = copy_of(network).body
        for conv, norm in pairs:
            _fold(twin.get_submodule(conv), twin.get_submodule(norm))
            twin.set_submodule(norm, nn.Identity())
        slack = TOLERANCE * float(expected.abs().max())
        if torch.allclose(twin(images), expected, rtol=0, atol=slack):
            return twin
    return body


def _watch(body: nn.Module, images: Tensor) -> tuple[Tensor, list[tuple[str, str]]]:
    """Run the body. Return its output, and the names of each convolution and its BatchNorm."""
    convolved: dict[Tensor, str] = {}
    pairs = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(layer) is nn.Conv2d:
            convolved[output] = name
        elif inputs and inputs[0] in convolved and layer.running_mean is not None:
            pairs.append((convolved[inputs[0]], name))

    with ExitStack() as hooks:
        for name, layer in body.named_modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        return body(images), pairs


def _fold(conv: nn.Module, norm: nn.Module) -> None:
    assert isinstance(conv, nn.Conv2d)
    assert isinstance(norm, nn.BatchNorm2d)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    conv.weight, conv.bias = fuse_conv_bn_weights(
        *(conv.weight, conv.bias, norm.running_mean, norm.running_var),
        *(norm.eps, norm.weight, norm.bias),
    )
