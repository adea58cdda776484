"""Estimates a client's class prior, or else its offset, and adds it to the head's bias."""

import torch
from torch import Tensor

from fedweave.core.tensors import Tensors
from fedweave.training.learner import Learner

EXAMPLES_FOR_OFFSET = 2048
OFFSET_PENALTY = 4.0  # shrinks a regression's offset as four examples without an error would
MOST_NEWTON_STEPS, SETTLED = 20, 1e-3


def log_prior(counts: Tensor, smoothing: float | Tensor) -> Tensor:
    smoothed = counts.float() + smoothing
    return (smoothed / smoothed.sum()).log()


def fitting_smoothing(counts: Tensor) -> Tensor:
    """Estimate the α of the symmetric Dirichlet distribution that these counts come from.

    It is the posterior's geometric mean over 0.01 to 100, so a few images give a cautious prior.
    """
    alphas = 10 ** torch.linspace(-2, 2, 17, device=counts.device)
    total, each = len(counts) * alphas, alphas[:, None]
    of_classes = ((counts + each).lgamma() - each.lgamma()).sum(dim=1)
    log_likelihoods = of_classes + total.lgamma() - (counts.sum() + total).lgamma()
    return (log_likelihoods.softmax(dim=0) * alphas.log()).sum().exp()


def fitting_offset(learner: Learner, model: Tensors) -> Tensor:
    """Find the o that minimizes Σ loss(outputs + o) + λ/2 ‖o‖² over the training examples.

    The mean target would not do: where a client's inputs explain it, it would count twice.
    """
    examples = learner.data.train
    examples = examples.select(learner.random.permutation(len(examples))[:EXAMPLES_FOR_OFFSET])
    learner.load(model)
    seen = learner.tally(examples)
    outputs, targets = seen["outputs"], seen["targets"]
    offset = outputs.new_zeros(learner.layout.classes)
    for _ in range(MOST_NEWTON_STEPS if len(examples) else 0):
        with torch.enable_grad():
            at = offset.clone().requires_grad_()
            total = learner.task.loss(outputs + at, targets) * targets.numel()
            total = total + OFFSET_PENALTY / 2 * at.square().sum()
            (slope,) = torch.autograd.grad(total, at, create_graph=True)
            (curvature,) = torch.autograd.grad(slope.sum(), at)  # the outputs are independent
        step = (slope.detach() / curvature).clamp(-1, 1)  # a sigmoid's tail would overshoot
        offset = offset - step
        if not step.abs().max() > SETTLED:
            break
    return offset


def with_bias(model: Tensors, shift: Tensor) -> Tensors:
    return model | {"head.bias": model["head.bias"] + shift}


def with_prior(model: Tensors, counts: Tensor, smoothing: float) -> Tensors:
    return with_bias(model, log_prior(counts, smoothing))
