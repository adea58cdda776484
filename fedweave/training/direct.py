"""A step of LeNet-5 or the 4-layer CNN under a `SoftmaxLoss`, without autograd.

Any other loss has the same chain of kernels for the body, and torch's operations after it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors
from fedweave.models.kernels.autograd import are_unhooked
from fedweave.models.kernels.chain import NativeChain, Pass, is_laid_out, links_for
from fedweave.models.kernels.head import CrossEntropy
from fedweave.models.network import Network
from fedweave.training.losses import SoftmaxLoss
from fedweave.training.optimizers import Correction, Optimizer, optimizer_for
from fedweave.training.step import Step


class DirectStep(Step):
    """Trains a chain and its head. The optimizer holds the weights of both, in their order."""

    def __init__(self, loss: SoftmaxLoss, optimizer: Optimizer) -> None:
        super().__init__(loss, optimizer, (), optimizer.parameters[0].device)
        self._softmax = loss
        self.total_loss = self.total_loss.float()  # which C adds to
        self._shape: tuple[int, ...] = ()
        self._kernels: tuple[Pass, CrossEntropy, list[Tensor]] | None = None

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        self.prepare_for(images)
        if not self._kernels:
            return super().__call__(images, labels)
        (body, head, gradients), loss = self._kernels, self._softmax
        features = body.forward(images)
        kept = dropout(torch.ones_like(features), loss.dropout) if loss.dropout else None
        grads = head(features if kept is None else features * kept, labels, self.total_loss)
        if kept is not None:
            grads.mul_(kept)
        if loss.penalty:
            mean = features.mean(dim=0)
            grads.add_(mean, alpha=2 * loss.penalty / len(labels))
            self.total_loss.add_(mean.dot(mean), alpha=loss.penalty * len(labels))
        body.backward(grads, gradients)
        with torch.no_grad():
            return self.optimizer.descend(gradients + head.gradients)

    def prepare_for(self, images: Tensor) -> None:
        """Load the kernels for batches like this one, and make room for them."""
        if images.shape == self._shape:
            return
        self._shape, self._kernels = images.shape, None
        *weights, weight, bias = self.optimizer.parameters
        links, count, offset = links_for(images, weights), images.shape[0], self._softmax.offset
        if links and (head := CrossEntropy.of((count, *links[-1].shape), weight, bias, offset)):
            body = Pass(links, count, weights)
            self._kernels = body, head, body.empty_gradients()


class DirectSteps:
    """Keeps the latest step for the next client. Setting one up takes as long as a small batch."""

    def __init__(self) -> None:
        self._kept: tuple[object, DirectStep] | None = None

    def step_for(
        self, loss: SoftmaxLoss, trained: Tensors, recipe: Recipe, correction: Correction | None
    ) -> DirectStep | None:
        """Return a step in a fresh state. None if autograd has to do the work."""
        if not (loss.is_cross_entropy and _suits(loss.network, list(trained.values()), recipe)):
            return None
        places = [(id(each), each.data_ptr(), each.shape) for each in trained.values()]
        offset = None if loss.offset is None else loss.offset.data_ptr()
        key = places, offset, loss.dropout, loss.penalty, recipe
        if correction is None and self._kept and self._kept[0] == key:
            self._kept[1].restart(recipe.lr)
            return self._kept[1]
        step = DirectStep(loss, optimizer_for(trained, recipe, correction))
        self._kept = None if correction else (key, step)
        return step


def _suits(network: Network, trained: list[Tensor], recipe: Recipe) -> bool:
    """Tell whether all of a chain and its head is trained, and no hook would be passed over."""
    body, head = network.body, network.head
    if not (type(network) is Network and type(body) is NativeChain and type(head) is nn.Linear):
        return False
    weights = [*body.weights(), head.weight, head.bias]
    return (
        head.weight.is_cpu
        and not (recipe.precision == "bf16" or recipe.compile or network.taps)
        and are_unhooked(network, body, head)
        and list(map(id, weights)) == list(map(id, trained))
        and all(
            each.requires_grad and is_laid_out(each) and not _is_watched(each) for each in weights
        )
    )


def _is_watched(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
