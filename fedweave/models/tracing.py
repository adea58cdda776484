"""Watches a forward pass, to see which linear layers' outputs a network returns."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Call:
    """Of an `nn.Linear`."""

    layer: str
    features: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Trace:
    calls: list[Call]  # in the order that they ran
    output: object
    count: int  # of the images

    @property
    def is_wrapped(self) -> bool:
        return not isinstance(self.output, Tensor)

    @property
    def returned(self) -> dict[str, Call]:
        """The layers whose outputs come back as they are, with a row for each image."""
        outputs = {(tensor.data_ptr(), tensor.shape) for tensor in _tensors_in(self.output)}
        return {
            call.layer: call
            for call in self.calls
            if (call.scores.data_ptr(), call.scores.shape) in outputs
            and call.scores.shape[:-1] == (self.count,)
            and not call.scores._version
        }

    def times_run(self, layer: str) -> int:
        return sum(call.layer == layer for call in self.calls)


def trace(module: nn.Module, images: Tensor) -> Trace:
    calls = []

    def note(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], scores: Tensor) -> None:
        calls.append(Call(name, inputs[0] if inputs else scores.new_empty(0), scores))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if name and isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        return Trace(calls, module(images), len(images))


@contextmanager
def keeping_random_streams() -> Iterator[None]:
    """A user's network may draw from any of the three global generators."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _tensors_in(output: object) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors_in(part)]
    if isinstance(output, Mapping):
        return _tensors_in(list(output.values()))
    attributes = getattr(output, "__dict__", {}).values()  # as of a dataclass
    return [value for value in attributes if isinstance(value, Tensor)]
