"""A step of LeNet-5 or the 4-layer CNN by plain cross-entropy, without autograd's engine.

It calls the kernels that autograd would call, in the same order, and so gives the same bits.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedweave.models.kernels.chain import NativeChain, Pass, has_hooks, is_laid_out, links_for
from fedweave.models.network import Network
from fedweave.training.optimizers import Optimizer
from fedweave.training.step import Loss, Step

aten = torch.ops.aten
ONE = torch.ones((), dtype=torch.float32)
MEAN, IGNORED_LABEL = 1, -100  # as `cross_entropy` has them by default


class DirectStep(Step):
    """Trains a chain and its head. The optimizer holds the weights of both, in their order."""

    def __init__(self, loss: Loss, optimizer: Optimizer) -> None:
        super().__init__(loss, optimizer, (), optimizer.parameters[0].device)
        *self._body, self._weight, self._bias = (each.detach() for each in optimizer.parameters)
        self._shape: tuple[int, ...] = ()
        self._pass: Pass | None = None
        self._gradients: list[Tensor] = []

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        if images.shape != self._shape:
            self._prepare_for(images)
        if not self._pass:
            super().__call__(images, labels)
            return
        features = self._pass.forward(images)
        loss, grads = _cross_entropy(linear(features, self._weight, self._bias), labels)
        self._pass.backward(grads.mm(self._weight), self._gradients)
        with torch.no_grad():
            self.optimizer.descend([*self._gradients, grads.T.mm(features), grads.sum(dim=0)])
        self.total_loss.add_(loss, alpha=self._shape[0])

    def _prepare_for(self, images: Tensor) -> None:
        self._shape, self._pass = images.shape, None
        if links := links_for(images, self._body):
            self._pass = Pass(links, len(images), self._body)
            self._gradients = self._gradients or self._pass.empty_gradients()


def suits_direct_step(network: Network, optimizer: Optimizer) -> bool:
    """Tell whether all of a chain and its head is trained, and no hook would be passed over."""
    body, head, recipe = network.body, network.head, optimizer.recipe
    if not (type(network) is Network and type(body) is NativeChain and type(head) is nn.Linear):
        return False
    weights = [*body.weights(), head.weight, head.bias]
    return (
        not (recipe.precision == "bf16" or recipe.compile or network.taps)
        and not has_hooks(network, body, head)
        and list(map(id, weights)) == list(map(id, optimizer.parameters))
        and all(
            each.requires_grad and is_laid_out(each) and not _is_watched(each) for each in weights
        )
    )


def _is_watched(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _cross_entropy(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the loss, and its gradient by the scores."""
    logs = scores.log_softmax(dim=1)
    how = logs, labels, None, MEAN, IGNORED_LABEL
    loss, count = aten.nll_loss_forward.default(*how)
    upstream = aten.nll_loss_backward.default(ONE, *how, count)
    return loss, torch._log_softmax_backward_data(upstream, logs, 1, logs.dtype)
