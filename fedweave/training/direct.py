"""A step of LeNet-5 or the 4-layer CNN without autograd, whose bookkeeping is most of a small step.

It calls the kernels that autograd would call, in the same order, and so gives the same bits.
"""

import ctypes
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fedweave.kernels.stage import NativeStage, backward, forward, library_for
from fedweave.models.network import Network
from fedweave.training.sgd import Sgd

aten = torch.ops.aten
MEAN, IGNORED_LABEL = 1, -100  # as `cross_entropy` has them by default


@dataclass(frozen=True)
class SmallCnn:
    """Convolution stages in C, and then dense layers with a ReLU between each two."""

    stages: list[tuple[ctypes.CDLL, Tensor, Tensor]]
    dense: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, network: Network, height: int, width: int) -> Self | None:
        """For one of our own networks. None unless it has stages, and all can be compiled."""
        layers, stages = [*network.body.children(), network.head], []
        for stage in (layer for layer in layers if isinstance(layer, NativeStage)):
            maps = torch.empty(1, stage.in_channels, height, width)
            if not (library := library_for(maps, stage.weight)):
                return None
            stages.append((library, stage.weight, stage.bias))
            height, width = ((side - stage.kernel_size[0] + 1) // 2 for side in (height, width))
        dense = [(layer.weight, layer.bias) for layer in layers if isinstance(layer, nn.Linear)]
        return cls(stages, list(dense)) if stages else None

    def loss_and_gradients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps, passed = images, []
        for library, weight, bias in self.stages:
            pooled, winners = forward(library, maps, weight, bias)
            passed.append((library, maps, weight, winners))
            maps = pooled
        inputs = [maps.flatten(1)]
        for weight, bias in self.dense[:-1]:
            inputs.append(torch.addmm(bias, inputs[-1], weight.T).relu_())
        weight, bias = self.dense[-1]
        loss, slopes = _cross_entropy(torch.addmm(bias, inputs[-1], weight.T), labels)

        gradients: list[Tensor] = []
        for weight, _ in reversed(self.dense):
            features = inputs.pop()
            gradients = [slopes.T.mm(features), slopes.sum(dim=0), *gradients]
            slopes = slopes.mm(weight)
            if inputs:
                slopes = aten.threshold_backward.default(slopes, features, 0)
        slopes = slopes.view(maps.shape)
        while passed:
            slopes, *of_stage = backward(*passed.pop(), slopes, to_maps=bool(passed))
            gradients = of_stage + gradients
        return loss, gradients


class DirectStep:
    """What `Step` does for cross-entropy on all parameters."""

    def __init__(self, network: SmallCnn, optimizer: Sgd) -> None:
        self._network, self._optimizer = network, optimizer
        self.total_loss = torch.zeros(())

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor) -> None:
        loss, gradients = self._network.loss_and_gradients(images, labels)
        self._optimizer.apply(gradients)
        self.total_loss.add_(loss, alpha=len(labels))


def _cross_entropy(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient by the scores."""
    logs = scores.log_softmax(dim=1)
    how = logs, labels, None, MEAN, IGNORED_LABEL
    loss, count = aten.nll_loss_forward.default(*how)
    slopes = aten.nll_loss_backward.default(torch.ones(()), *how, count)
    return loss, torch._log_softmax_backward_data(slopes, logs, 1, logs.dtype)
