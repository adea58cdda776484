"""Trains by DP-SGD (Abadi et al., 2016), in a way that no client's exact size enters.

    batch     each unit, an example or a subject, on its own with probability q
    sum       Σ clip(an example's gradient, C) / (its subject's examples) + N(0, σ²C²)
    gradient  that sum / max(train.batch_size, a noisy count of the batch's units)

The steps and q follow from the recipe alone, and so are the same at every client. The sum and the
count are one Gaussian release with the multiplier z, of which the count takes a small share.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors
from fedweave.core.transfers import move
from fedweave.datasets.batches.examples import Examples
from fedweave.errors import RefusalError
from fedweave.models.network import Network
from fedweave.training.accelerators import seed_device
from fedweave.training.mechanisms import (
    Release,
    deviations,
    secret_normal,
    secret_uniform,
    subject_weights,
)
from fedweave.training.optimizers import Optimizer
from fedweave.training.step import Loss, autocast

STEPS = 20  # in a round, unless the recipe says
SHARES = {"gradient": 0.98, "count": 0.02}
GRADIENT_BYTES = 2**25  # of the examples whose gradients are in memory at a time
MOST_IMAGES = 32  # likewise, for the sake of their maps


def release_of(recipe: Recipe, noise: float) -> Release:
    """Describe a round, in which an example is drawn `train.epochs` times on average."""
    steps = recipe.steps or max(recipe.epochs, recipe.min_steps or STEPS)
    return Release(noise, min(1.0, recipe.epochs / steps), steps)


class DpSgd:
    """Holds a client's training examples, and lets out only one accounted release about them."""

    def __init__(
        self, examples: Examples, subjects: NDArray[np.int64], release: Release, clip: float
    ) -> None:
        self._examples, self._subjects = examples, subjects
        self._release, self._clip = release, clip
        self._weights = subject_weights(subjects).numpy()
        self._scales = deviations(release.noise, {"gradient": clip, "count": 1.0}, SHARES)

    @property
    def expected_examples(self) -> float:
        """The examples that a round's steps draw on average. Their true number is a secret."""
        return self._release.steps * self._release.rate * len(self._examples)

    def fit(self, network: Network, loss: Loss, optimizer: Optimizer) -> int:
        """Take the round's steps, and return their number."""
        parameters, recipe = optimizer.parameters, optimizer.recipe
        # With a known seed, one more example would shift the others' dropout in a known way.
        seed_device(parameters[0].device, secrets.randbits(63))
        gradients, counted = ExampleGradients(network, loss, parameters, recipe), 0.0
        units = int(self._subjects.max(initial=-1)) + 1
        for step in range(1, self._release.steps + 1):
            is_drawn = secret_uniform(units) < self._release.rate
            before = [each.detach().clone() for each in network.parameters() if each.requires_grad]
            total = self._noisy_sum(gradients, np.flatnonzero(is_drawn[self._subjects]), recipe)
            _check_unchanged(network, before)
            counted += is_drawn.sum() + self._scales["count"] * float(secret_normal(1))
            # Two standard errors less, so that the noise alone seldom shortens a step.
            surely = counted / step - 2 * self._scales["count"] / math.sqrt(step)
            with torch.no_grad():
                optimizer.apply([each.div_(max(recipe.batch_size, surely)) for each in total])
        return self._release.steps

    def _noisy_sum(
        self, gradients: "ExampleGradients", positions: NDArray[np.int64], recipe: Recipe
    ) -> list[Tensor]:
        parameters = gradients.trained
        sizes, device = [each.numel() for each in parameters], parameters[0].device
        noise = (self._scales["gradient"] * secret_normal(sum(sizes))).float()
        (total,) = move([noise], device)
        parts = total.split(sizes)
        most = max(1, GRADIENT_BYTES // total.nbytes)
        if self._examples.features is None or recipe.augment:
            most = min(most, MOST_IMAGES)
        for images, labels, weight in self._batches(positions, most, recipe.augment):
            rows = [each.reshape(len(labels), -1) for each in gradients.of(images, labels)]
            norms = torch.stack([each.norm(dim=1) for each in rows]).norm(dim=0)
            # An example whose gradient is not finite adds nothing, or it would give itself away.
            factors = (self._clip / norms).clamp(max=1).nan_to_num(0.0) * weight
            for part, each in zip(parts, rows, strict=True):
                part.add_(factors @ each.nan_to_num(0.0, 0.0, 0.0))
        # The fused optimizers need each gradient laid out like its parameter.
        pairs = zip(parameters, parts, strict=True)
        return [torch.empty_like(each).copy_(part.view(each.shape)) for each, part in pairs]

    def _batches(
        self, positions: NDArray[np.int64], size: int, augment: bool
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield images and labels whose subjects are of one size, with one over that size."""
        random, weights = np.random.default_rng() if augment else None, self._weights[positions]
        for weight in np.unique(weights):
            alike = self._examples.select(positions[weights == weight])
            for images, labels in alike.batches(size, random, augment):
                yield images, labels, float(weight)


def _check_unchanged(network: Network, before: list[Tensor]) -> None:
    """Refuse a layer that writes what it has seen into its weights, past the clipping."""
    now = (each for each in network.parameters() if each.requires_grad)
    if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(before, now, strict=True)):
        raise RefusalError("its model sets its own weights, to which DP-SGD adds no noise")


class ExampleGradients(nn.Module):
    """Computes each example's gradient from a batch of that one, so no loss can mix examples."""

    def __init__(
        self, network: Network, loss: Loss, parameters: list[Tensor], recipe: Recipe
    ) -> None:
        super().__init__()
        self.network, self.trained, self._loss, self._recipe = network, parameters, loss, recipe
        own = {name: each for name, each in self.named_parameters() if each.requires_grad}
        names = {id(each): name for name, each in own.items()}
        self._names = [names.get(id(each), "") for each in parameters]
        self._detached: Tensors = {name: each.detach() for name, each in own.items()}
        self._can_vectorize = all(self._names)

    def forward(self, image: Tensor, label: Tensor) -> Tensor:
        taps = self.network.taps
        with autocast(self._recipe, label.device):
            value = self._loss(image[None], label[None])
            return taps.add_side_losses(value, label[None]) if taps else value

    def of(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        """Return a tensor for each parameter, whose first axis is the examples."""
        if self._can_vectorize:
            with suppress(RuntimeError):  # such as of a layer that `vmap` has no rule for
                if found := self._vectorized(images, labels):
                    return found
            self._can_vectorize = False
        losses = map(self, images, labels)
        each = (torch.autograd.grad(one, self.trained, materialize_grads=True) for one in losses)
        return [torch.stack(column) for column in zip(*each, strict=True)]

    def _vectorized(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        """Return nothing if the loss holds parameters of its own, which no call can replace."""

        def loss(trained: Tensors, image: Tensor, label: Tensor) -> Tensor:
            weights = self._detached | trained
            value: Tensor = torch.func.functional_call(self, weights, (image, label))
            return value

        of_all = torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0), randomness="different")
        gradients, losses = of_all({n: self._detached[n] for n in self._names}, images, labels)
        return [] if losses.requires_grad else [gradients[name] for name in self._names]
