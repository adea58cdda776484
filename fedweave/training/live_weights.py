"""Loads and copies the weights of a network that stays on its device from client to client."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedweave.core.tensors import Tensors, pick
from fedweave.core.transfers import copy_all, move
from fedweave.models.network import Layout, Network
from fedweave.training.accelerators import memory_format


class LiveWeights:
    """Gives access to a network's tensors by name."""

    def __init__(self, network: Network) -> None:
        self.device = next(network.head.parameters()).device
        self.network = network.to(memory_format=memory_format(self.device))
        self.layout = Layout.of(network)
        self._live: Tensors = network.trained_state()  # a layer may set `.data`
        self._buffers = [
            (name, layer, key)
            for path, layer in network.named_modules()
            for key in layer._buffers
            if (name := f"{path}.{key}") in self._live
        ]
        self._parameters: Tensors = network.trained_parameters()
        self._in_place: Tensors = {}

    def to_device(self, tensors: Tensors) -> Tensors:
        return dict(zip(tensors, move(list(tensors.values()), self.device), strict=True))

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        """Overwrite the tensors that `weights` names, and keep the others."""
        self._follow_buffers()
        for name, tensor in weights.items():
            if tensor.shape != self._live[name].shape:
                raise ValueError(f"{name} has shape {tensor.shape}, not {self._live[name].shape}")
        copy_all([self._live[name] for name in weights], list(weights.values()))

    @torch.no_grad()
    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        """Copy the named tensors, or all of them."""
        self._follow_buffers()
        chosen = self._live if names is None else pick(self._live, names)
        copies = {name: tensor.new_empty(tensor.shape) for name, tensor in chosen.items()}
        copy_all(list(copies.values()), list(chosen.values()))
        return copies

    def parameters(self, names: Iterable[str]) -> Tensors:
        """Return the trainable tensors among `names`, themselves and not copies."""
        return {name: self._parameters[name] for name in names if name in self._parameters}

    def in_place(self, name: str, tensor: Tensor) -> Tensor:
        """Copy a tensor of a loss to where a CUDA graph finds it again for the next client."""
        return self._in_place.setdefault(name, torch.empty_like(tensor)).copy_(tensor)

    def _follow_buffers(self) -> None:
        """Look the buffers up again, since a `forward` may have assigned new tensors to them."""
        for name, layer, key in self._buffers:
            self._live[name] = getattr(layer, key)
