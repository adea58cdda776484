"""Tries a user's network before a run, in each way that the strategy's clients will use it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedweave.core.settings.run import Recipe, Settings
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.errors import UsageError
from fedweave.models.copying import copy_of
from fedweave.models.model import Model, build_model
from fedweave.models.named import described
from fedweave.models.network import Network
from fedweave.models.tracing import keeping_random_streams
from fedweave.strategies.base.client import ClientHalf
from fedweave.training.learner import Learner
from fedweave.training.step import SMALLEST_BATCH_FOR_STATISTICS
from fedweave.training.tasks import task_of
from fedweave.training.threads import using_threads

log = logging.getLogger(__name__)

TOLERANCE = 1e-3  # of the largest value; kernels round differently for each size of batch


@using_threads(1)
def try_network(model: Model, settings: Settings, half: ClientHalf) -> None:
    """Refuse what cannot work, and warn of what may not be meant. `model` stays untouched."""
    _check_batch_size(model, settings.train.batch_size)
    if model.settings.is_stock and model.settings.tune != "lora":
        return
    if model.why_untrainable:
        raise UsageError(model.why_untrainable)
    strategy = f"strategy={settings.strategy.name}"
    streams = settings.cuda.streams or (2 if settings.cuda.graphs else 1)
    with keeping_random_streams():
        trial = _Trial(model, settings.train.batch_size)
        trial.check_finite()
        trial.score()
        trial.train()
        if half.needs_plain_head:
            trial.check_plain_head(strategy)
        if half.copies_network or streams > 1:
            trial.check_copy(strategy if half.copies_network else "cuda.streams above 1")


def _check_batch_size(model: Model, batch_size: int) -> None:
    """Refuse batches so small that BatchNorm would never get statistics."""
    if batch_size >= SMALLEST_BATCH_FOR_STATISTICS:
        return
    means = [
        layer.running_mean
        for layer in copy_of(model.network).train().modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
    ]
    finding = f"train.batch_size={batch_size} is too small for BatchNorm"
    if any(mean is not None and mean.any() for mean in means):
        log.warning("%s, which keeps the statistics that it starts with.", finding)
    elif any(mean is not None for mean in means):
        raise UsageError(
            f"{finding}, which would never normalize. Raise it to {SMALLEST_BATCH_FOR_STATISTICS}, "
            f"or use {'model.norm=group' if model.settings.norm else 'GroupNorm'}."
        )


def _twin_of(model: Model) -> Network:
    """Make an independent network. A user's is built anew, since a copy may use the original."""
    if not model.settings.is_imported:
        return copy_of(model.network)
    unloaded = model.settings.model_copy(update={"pretrained": None})
    return build_model(unloaded, model.inputs.shape, model.classes, seed=0).network


class _Trial:
    """Trains and scores a network of its own on noise."""

    def __init__(self, model: Model, batch_size: int) -> None:
        self._model, self._subject = model, f"model={model.settings.name}"
        self._several = min(batch_size, SMALLEST_BATCH_FOR_STATISTICS)
        network = _twin_of(model)
        recipe = Recipe(epochs=1, batch_size=self._several, lr=1e-3)
        task, count = task_of(model.data), max(3, self._several)
        self._learner = Learner(network, recipe, model.initial, task=task)
        noise = torch.from_numpy(model.inputs.noise(count))
        self._noise = Examples.of(noise, task.some_targets(count), model.mean, model.std)
        self._inputs, _ = next(self._noise.select(np.arange(3)).batches(3))
        self._noun = model.inputs.noun
        self._one = f"one {self._noun.removesuffix('s')}"
        self._restart()
        with self._refusing(f"scoring 3 {self._noun}"):
            self._features = self._features_of(network.body, self._inputs)

    def check_finite(self) -> None:
        for name, tensor in self._model.initial.items():
            if not tensor.isfinite().all():
                raise UsageError(
                    f"{self._subject} has values in {self._own_name(name)} that are not finite, so "
                    "no upload would be accepted. Register a constant with persistent=False."
                )

    def score(self) -> None:
        with self._refusing(f"scoring {self._one}"):
            alone = self._features_of(self._learner.network.body, self._inputs[:1])
        if not _are_close(alone, self._features[:1]):
            raise UsageError(
                f"{self._subject} scores an example differently alone and in a batch, so its "
                "score would not hold for a prediction. Turn off any dropout or batch "
                "statistics that stay on in evaluation."
            )

    def train(self) -> None:
        learner = self._learner
        unreached = learner.parameters(learner.layout.parameters)
        for name, parameter in unreached.items():
            parameter.requires_grad_().register_hook(partial(_strike, unreached, name))
        for count in (self._several, 1):
            batch = f"{count} {self._noun}" if count > 1 else self._one
            with self._refusing(f"training on {batch}"):
                learner.fit(examples=self._noise.select(np.arange(count)))
        # A backbone may keep what only its pre-training used, such as a mask token.
        if unreached and not (self._model.backbone and self._model.settings.tune == "all"):
            log.warning(
                "%s: no gradient reached %s in a trial (%d such tensors), so they may never learn.",
                self._subject,
                self._own_name(next(iter(unreached))),
                len(unreached),
            )
        self._check_mode_keeps_weights()
        self._restart()
        with self._refusing("scoring after training"):
            again = self._features_of(learner.network.body, self._inputs)
        if not _are_close(again, self._features):
            raise UsageError(
                f"{self._subject} gives other scores for the same weights and seed, so its "
                "score would not hold for the saved model. Keep what it remembers in its state "
                "dict, and draw only from torch's generator."
            )

    @torch.no_grad()
    def check_plain_head(self, needed_by: str) -> None:
        weights, features = self._learner.weights(self._learner.layout.head), self._features
        if weights.keys() != {"head.weight", "head.bias"} or not _are_close(
            self._learner.network.head(features),
            linear(features, weights["head.weight"], weights["head.bias"]),
        ):
            raise UsageError(
                f"{needed_by} computes with the head's weight and bias, and the head "
                f"{self._model.architecture.head} of {self._subject} is not a plain nn.Linear. "
                "Make it one, without weight norm or the like, or use another strategy."
            )

    @torch.no_grad()
    def check_copy(self, needed_by: str) -> None:
        """Check that a copy is independent, by spoiling the original."""
        advice = (
            f"{needed_by} needs copies of the network. A lambda or a nested function that uses "
            "`self` stays tied to the original: make it a method."
        )
        with self._refusing("running a copy", advice):
            twin = self._learner.frozen_body(self._learner.initial)
            for parameter in self._learner.network.trained_parameters().values():
                parameter.fill_(torch.nan)
            features = self._features_of(twin, self._inputs)
        if not _are_close(features, self._features):
            raise UsageError(f"A copy of {self._subject} still uses the original. {advice}")

    def _check_mode_keeps_weights(self) -> None:
        trained = self._learner.weights()
        self._learner.network.eval()
        for name, tensor in self._learner.weights().items():
            if not torch.allclose(tensor, trained[name], rtol=0, atol=0, equal_nan=True):
                raise UsageError(
                    f"{self._subject} changes {self._own_name(name)} when it switches to "
                    "evaluation, which would spoil the weights that a client loads. "
                    "If it merges LoRA weights there, turn that off."
                )

    def _restart(self) -> None:
        self._learner.begin(ClientData(self._noise, self._noise, self._noise), 0, 0, 0, "trial")

    @torch.no_grad()
    def _features_of(self, body: nn.Module, inputs: Tensor) -> Tensor:
        body.eval()
        torch.default_generator.manual_seed(0)
        features: Tensor = body(inputs)
        if features.shape != (wanted := (len(inputs), self._learner.layout.features)):
            raise ValueError(f"its head is given shape {tuple(features.shape)}, not {wanted}")
        return features

    def _own_name(self, name: str) -> str:
        part, _, rest = name.partition(".")
        return rest if part == "body" else f"{self._model.architecture.head}.{rest}"

    @contextmanager
    def _refusing(self, action: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # it is not our code
            advice = advice or (
                f"Its forward should take any number of {self._noun} and nothing else, call its "
                f"head {self._model.architecture.head} once, and return that layer's output."
            )
            raise UsageError(
                f"{self._subject} fails in {action}: {described(error)}. {advice}"
            ) from error


def _strike(unreached: dict[str, Tensor], name: str, _gradient: Tensor) -> None:
    unreached.pop(name, None)


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    slack = TOLERANCE * float(theirs.nan_to_num().abs().max())
    return torch.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)
