"""Moves BatchNorm's shared statistics towards those of one client's images.

A client trains on batches that are normalized by its own images. Under label skew their statistics
are far from the federation's mean, by which it would otherwise predict.
"""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedweave.core.tensors import Tensors
from fedweave.training.learner import Learner

OWN_SHARE = 0.5
FEWEST_IMAGES = 32  # the statistics of fewer are mostly noise


@torch.no_grad()
def with_own_statistics(learner: Learner, model: Tensors) -> Tensors:
    """Return `model` with the statistics of a batch of training images mixed in."""
    network, examples = learner.network.train(), learner.data.train
    norms = [
        layer
        for layer in network.body.modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
    ]
    if not norms or len(examples) < FEWEST_IMAGES:
        return model
    learner.load(model)
    network.eval()
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.train().momentum = OWN_SHARE
        network.body(next(examples.batches(learner.scoring_batch, learner.random))[0])
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.eval().momentum = momentum
    return model | learner.weights(n for n in model if n.endswith(("running_mean", "running_var")))
