"""A step of LeNet-5 or the 4-layer CNN by plain cross-entropy, without autograd's engine.

It calls the kernels that autograd would call, in the same order, and so gives the same bits.
"""

import torch
from torch import Tensor, nn

from fedweave.models.kernels.chain import NativeChain, has_hooks, kernels_for
from fedweave.models.kernels.operands import suit_c
from fedweave.models.network import Network
from fedweave.training.optimizers import Optimizer
from fedweave.training.step import Step

aten = torch.ops.aten
MEAN, IGNORED_LABEL = 1, -100  # as `cross_entropy` has them by default


class DirectStep(Step):
    """Trains a chain and its head. The optimizer holds the weights of both, in their order."""

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        *body, weight, bias = weights = self.optimizer.parameters
        if not (suit_c(images, *weights) and (kernels := kernels_for(images, body))):
            return super().__call__(images, labels)
        with torch.no_grad():
            features, pullback = kernels(images, *body)
            loss, grads = _cross_entropy(torch.addmm(bias, features, weight.T), labels)
            _, *of_body = pullback(grads.mm(weight), [False])
            self.optimizer.descend([*of_body, grads.T.mm(features), grads.sum(dim=0)])
            self.total_loss.add_(loss, alpha=labels.shape[0])
        return None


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
        and all(each.requires_grad and not _is_watched(each) for each in weights)
    )


def _is_watched(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _cross_entropy(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the loss, and its gradient by the scores."""
    logs = scores.log_softmax(dim=1)
    how = logs, labels, None, MEAN, IGNORED_LABEL
    loss, count = aten.nll_loss_forward.default(*how)
    upstream = aten.nll_loss_backward.default(torch.ones(()), *how, count)
    return loss, torch._log_softmax_backward_data(upstream, logs, 1, logs.dtype)
