"""Has a client half train so that its upload hides each record, whatever else the server asks."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from fedweave.core.tensors import Bundle
from fedweave.datasets.batches.examples import ClientData
from fedweave.datasets.units import number_units
from fedweave.errors import RefusalError
from fedweave.federation.requests import Train
from fedweave.strategies.base.client import ClientHalf
from fedweave.training.dp_sgd import DpSgd, release_of
from fedweave.training.learner import Learner
from fedweave.training.mechanisms import GaussianSums, Release, subject_weights

NOISED = "noised"  # marks a state that noised training has left; no half sees it


def check_start(request: Train, state: Bundle) -> None:
    """Refuse to start from anything that holds the client's examples without noise."""
    if request.run.own_start or (state and NOISED not in state):
        raise RefusalError("it would start from a model that it trained without noise")


def train_with_noise(
    half: ClientHalf,
    learner: Learner,
    request: Train,
    received: Bundle,
    state: Bundle,
    spend: Callable[[Release], None],
) -> tuple[Bundle, Bundle]:
    """Return the noised upload, and the new state.

    `spend` is told of the release first, and may refuse it.
    """
    if not request.noise:
        raise RefusalError("it is asked to protect records without any noise")
    units = units_of(learner.data)
    if half.noises_sums:
        spend(Release(request.noise))
        weights = subject_weights(units).float().to(learner.device)
        learner.mechanism = mechanism = GaussianSums(request.noise, weights, learner.survivors)
        upload, state = half.train(learner, received, state)
        if not mechanism.is_used:
            raise RefusalError("its strategy would send sums without their noise")
    elif half.obstacle_to_dp_sgd:
        raise RefusalError(f"its strategy cannot use DP-SGD: {half.obstacle_to_dp_sgd}")
    else:
        spend(release := release_of(learner.recipe, request.noise))
        with learner.sealed(DpSgd(learner.data.train, units, release, request.run.privacy.clip)):
            upload, state = half.train(learner, received, state)
    learner.mean_loss = torch.zeros(())  # the true one is exact
    return upload, state


def train_alone(
    half: ClientHalf, learner: Learner, received: Bundle, state: Bundle
) -> tuple[Bundle, Bundle]:
    """Train without noise, and let nothing of it leave."""
    upload, state = half.train(learner, received, state)
    if any(upload.values()):
        raise RefusalError("its strategy would upload what it has trained without noise")
    learner.mean_loss = torch.zeros(())
    return upload, state


def marked(state: Bundle) -> Bundle:
    return state and state | {NOISED: {"mark": torch.ones(())}}


def units_of(data: ClientData) -> NDArray[np.int64]:
    """Number each training example's unit of privacy."""
    return np.arange(len(data.train)) if data.subjects is None else number_units(data.subjects)
