"""Takes gradients at weights that stand in for the network's, for methods with an inner loop."""

import torch
from torch import Tensor

from fedweave.core.tensors import Tensors
from fedweave.training.learner import Learner


def loss_and_gradients(
    learner: Learner, weights: Tensors, inputs: Tensor, targets: Tensor
) -> tuple[Tensor, Tensors]:
    """Return the loss at `weights` and its gradients, as constants to any outer loss."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
    loss = learner.loss(inputs, targets, weights=leaves)
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return loss.detach(), dict(zip(leaves, gradients, strict=True))
