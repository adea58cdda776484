"""Trains a newcomer's model from a run's shared parts, and holds it against training alone."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedweave.client_app.features.finder import FeatureFinder
from fedweave.client_app.runtime import make_learner, trains_on_features
from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import Recipe
from fedweave.core.transfers import move_bundles
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.datasets.batches.resident import examples_on
from fedweave.datasets.holdout import own_validation
from fedweave.datasets.identities import subjects_of
from fedweave.datasets.images import ImageSet
from fedweave.errors import RunError, UsageError
from fedweave.serving.shared_parts import SharedParts
from fedweave.store.run_folder import RunFolder
from fedweave.strategies.loading import build_client_half
from fedweave.strategies.replies import to_host
from fedweave.training.learner import Learner
from fedweave.training.newcomers import newcomer_steps
from fedweave.training.predictors import Predictor
from fedweave.training.tasks import Sums, task_of

FOLDS = 5
ENOUGH_TO_VALIDATE = 200  # examples, after which no further fold is run


@dataclass(frozen=True)
class Score:
    """Holds the sums of both models on the same examples."""

    personalized: Sums = field(default_factory=dict)
    alone: Sums = field(default_factory=dict)

    @property
    def examples(self) -> int:
        return int(self.personalized.get("examples", 0))

    def __add__(self, other: "Score") -> "Score":
        pairs = (self.personalized, other.personalized), (self.alone, other.alone)
        return Score(
            *({name: np.add(a.get(name, 0), b[name]).tolist() for name in b} for a, b in pairs)
        )


class Newcomer:
    def __init__(
        self, shared: SharedParts, data: ImageSet, recipe: Recipe, device: torch.device
    ) -> None:
        """Prepare to fine-tune by `recipe`, and to train alone by it for at least as long.

        The `data` is encoded, and has its targets in the run's order.
        """
        self._metadata, self._model, self._recipe = shared.metadata, shared.build_model(), recipe
        self._task, self._noun = task_of(self._model.data), self._model.inputs.noun
        self._half = build_client_half(shared.metadata.strategy)
        self._learner = make_learner(self._model, recipe, self._half, device)
        (self._sent,) = move_bundles([shared.sent], device)
        self._held_out, self._data = own_validation(data.train), self._examples(data, device)
        self._subjects = subjects_of(data.train)

    def validate(self) -> Score:
        """Score on the data's own validation examples, or else by cross-validation by subject."""
        score, examples = Score(), self._data.train
        for held in self._folds():
            train, validation = (examples.select(np.flatnonzero(rows)) for rows in (~held, held))
            score += self._score(self._personalized(train), train, validation)
        return score

    def train(self) -> tuple[Predictor, Score]:
        """Train on all but the test examples, and return the model with its score on those."""
        data = self._data
        trained = self._personalized(data.train)
        weights = to_host({"model": trained.weights})["model"]
        predictor = replace(trained, weights={name: t.clone() for name, t in weights.items()})
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise RunError("The model's weights are no longer finite. Lower train.lr.")
        self._sums(trained, data.train)  # which refuses scores that are not finite
        return predictor, self._score(trained, data.train, data.test) if len(data.test) else Score()

    def save(self, predictor: Predictor, out: RunFolder) -> None:
        model = self._model
        if model.frozen:
            model.save_starting_weights(out.frozen_weights)
        model.save(predictor.weights, out.client_model(0), self._metadata.round, predictor.rule)

    def _score(self, personalized: Predictor, train: Examples, scored: Examples) -> Score:
        recipe = self._recipe
        of_tuning = recipe.steps or recipe.epochs * math.ceil(len(train) / recipe.batch_size)
        steps = max(of_tuning, newcomer_steps(len(train), recipe.batch_size, is_alone=True))
        alone = self._half.serve_newcomer(self._begin(train, steps), {})
        return Score(*(self._sums(each, scored) for each in (personalized, alone)))

    def _personalized(self, train: Examples) -> Predictor:
        return self._half.serve_newcomer(self._begin(train, self._recipe.steps), self._sent)

    def _begin(self, train: Examples, steps: int | None) -> Learner:
        learner, metadata = self._learner, self._metadata
        learner.begin(
            replace(self._data, train=train), 0, metadata.seed, metadata.round, "newcomer"
        )
        learner.recipe = self._recipe.model_copy(update={"steps": steps})
        return learner

    def _sums(self, predictor: Predictor, examples: Examples) -> Sums:
        self._learner.load(self._learner.initial | predictor.weights)
        tally = self._learner.tally(examples, predictor.rule)
        if tally["loss"].isnan():
            raise RunError(
                "The model gives scores that are not finite. Either the run diverged, or "
                f"train.lr is too high for these {self._noun}."
            )
        return self._task.sums({name: each.cpu() for name, each in tally.items()}, False)

    def _folds(self) -> list[NDArray[np.bool_]]:
        if self._held_out is not None and 0 < self._held_out.sum() < len(self._held_out):
            return [self._held_out]
        _, first, subject = np.unique(self._subjects, return_index=True, return_inverse=True)
        if (subjects := len(first)) < 2:
            raise UsageError(
                "A newcomer needs at least two subjects, to validate with one. "
                f"These {self._noun} are all copies, or show one subject."
            )
        in_order = first.argsort().argsort()[subject]
        fold_of = (
            random_stream(self._metadata.seed, "folds").permutation(subjects)[in_order] % FOLDS
        )
        needed = min(FOLDS, subjects, math.ceil(ENOUGH_TO_VALIDATE * FOLDS / len(subject)))
        return [fold_of == fold for fold in range(needed)]

    def _examples(self, data: ImageSet, device: torch.device) -> ClientData:
        model = self._model
        train, test = (
            examples_on(device, split, model.mean, model.std) for split in (data.train, data.test)
        )
        own = ClientData(train, train.select(np.empty(0, np.int64)), test)
        if not trains_on_features(model, self._half):
            return own
        return FeatureFinder(model).with_features(own, self._learner)
