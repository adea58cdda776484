"""A step of LeNet-5 or the 4-layer CNN without autograd, whose bookkeeping is most of a small step.

It calls the kernels that autograd would call, in the same order, and so gives the same bits.
"""

import ctypes
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fedweave.kernels.stage import NativeStage, library_for, stage_in_c
from fedweave.models.network import Network
from fedweave.training.optimizers import Optimizer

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
        maps, pullbacks = images, []
        for library, weight, bias in self.stages:
            maps, pullback = stage_in_c(library, maps, weight, bias)
            pullbacks.append(pullback)
        inputs = [maps.flatten(1)]
        for weight, bias in self.dense[:-1]:
            inputs.append(torch.addmm(bias, inputs[-1], weight.T).relu_())
        weight, bias = self.dense[-1]
        loss, upstream = _cross_entropy(torch.addmm(bias, inputs[-1], weight.T), labels)

        gradients: list[Tensor] = []
        for weight, _ in reversed(self.dense):
            features = inputs.pop()
            gradients = [upstream.T.mm(features), upstream.sum(dim=0), *gradients]
            upstream = upstream.mm(weight)
            if inputs:
                upstream = aten.threshold_backward.default(upstream, features, 0)
        upstream = upstream.view(maps.shape)
        while pullbacks:
            wanted = len(pullbacks) > 1, True, True  # but not the gradient by the images
            upstream, *of_stage = pullbacks.pop()(upstream, wanted)
            gradients = of_stage + gradients
        return loss, gradients


class DirectStep:
    """What `Step` does for cross-entropy on all parameters."""

    def __init__(self, network: SmallCnn, optimizer: Optimizer) -> None:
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
    upstream = aten.nll_loss_backward.default(torch.ones(()), *how, count)
    return loss, torch._log_softmax_backward_data(upstream, logs, 1, logs.dtype)
