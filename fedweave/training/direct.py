"""A step of LeNet-5 or the 4-layer CNN by plain cross-entropy, all in C and without autograd.

Any other loss has the same chain of kernels for the body, and torch's operations after it.
"""

import torch
from torch import Tensor, nn

from fedweave.models.kernels.chain import NativeChain, Pass, has_hooks, is_laid_out, links_for
from fedweave.models.kernels.head import CrossEntropy
from fedweave.models.network import Network
from fedweave.training.optimizers import Optimizer
from fedweave.training.step import Loss, Step


class DirectStep(Step):
    """Trains a chain and its head. The optimizer holds the weights of both, in their order."""

    def __init__(self, loss: Loss, optimizer: Optimizer) -> None:
        super().__init__(loss, optimizer, (), optimizer.parameters[0].device)
        self.total_loss = self.total_loss.float()  # which C adds to
        self._shape: tuple[int, ...] = ()
        self._kernels: tuple[Pass, CrossEntropy, list[Tensor]] | None = None

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        self.prepare_for(images)
        if self._kernels:
            body, head, gradients = self._kernels
            if head(body.forward(images), labels, self.total_loss):
                body.backward(head.grad_features, gradients)
                with torch.no_grad():
                    return self.optimizer.descend(gradients + head.gradients)
        return super().__call__(images, labels)

    def prepare_for(self, images: Tensor) -> None:
        """Load the kernels for batches like this one, and make room for them."""
        if images.shape == self._shape:
            return
        self._shape, self._kernels = images.shape, None
        *weights, weight, bias = self.optimizer.parameters
        links, count = links_for(images, weights), images.shape[0]
        if links and (head := CrossEntropy.of((count, *links[-1].shape), weight, bias)):
            body = Pass(links, count, weights)
            self._kernels = body, head, body.empty_gradients()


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
