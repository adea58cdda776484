"""Trains and scores a network on one client's data, for the length of one message."""

import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedweave.core.figures import MOST_FIGURES, is_figure_name
from fedweave.core.seeding import derive_seed, random_stream
from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors
from fedweave.datasets.batches.examples import Batch, ClientData, Examples
from fedweave.errors import RefusalError
from fedweave.models.copying import copy_of
from fedweave.models.decision_rule import DecisionRule, WithRule
from fedweave.models.kernels.pixels import prepared_in_c
from fedweave.models.network import Network
from fedweave.training.accelerators import seed_device
from fedweave.training.dp_sgd import DpSgd
from fedweave.training.graphs import GraphedStep, Graphs
from fedweave.training.live_weights import LiveWeights
from fedweave.training.losses import SoftmaxLoss
from fedweave.training.mechanisms import GaussianSums
from fedweave.training.optimizers import Correction, optimizer_for
from fedweave.training.schedules import scheduled
from fedweave.training.step import Loss as Loss
from fedweave.training.step import Step, autocast
from fedweave.training.stepper import Stepper
from fedweave.training.streams import let_others_run
from fedweave.training.tasks import Classes, Task
from fedweave.training.work import Work

STEPS_AT_A_TIME = 32  # that a client queues on a GPU before it lets the others run
SCORING_BATCH = 256
BATCH_KEYS = {"epochs", "steps", "min_steps", "batch_size"}


class Learner(LiveWeights):
    """Trains and scores `network`, which may be shared by clients, one at a time."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        initial: Tensors | None = None,
        *,
        task: Task | None = None,  # by default, classes
        graphs: Graphs | None = None,
        scoring_batch: int = SCORING_BATCH,
    ) -> None:
        super().__init__(network)
        self.task = task or Classes(self.layout.classes)
        if network.taps:
            network.taps.criterion = self.task.loss
        if recipe.compile:
            network.body.compile()
        self.recipe, self._unscheduled, self._by_client = recipe, recipe, recipe.by_client()
        self.stepper, self.scoring_batch = Stepper(network, graphs), scoring_batch
        self._prepare = prepared_in_c if recipe.native else None
        self._layers = list(network.modules())
        self._has_trained = self._is_training_round = self._is_sealed = False
        self._dp_sgd: DpSgd | None = None  # until it has been used
        self.mechanism: GaussianSums | None = None  # for a half that noises its own sums
        self.work = Work()  # since `begin`
        self.survivors = 1  # the fewest uploads that this one is sure to be summed with
        self.is_exposed = False  # whether a real device's upload travels unmasked
        self.initial = self.weights() if initial is None else self.to_device(initial)

    def begin(self, data: ClientData, client: int, seed: int, server_round: int, job: str) -> None:
        """Start on a message: back to the initial weights, with this job's random streams."""
        self.data, self.client, self.server_round = data, client, server_round
        self.mechanism, self.work = None, Work()
        self.figures: Tensors = {}
        self.random: np.random.Generator = random_stream(seed, job, server_round, client)
        self.mean_loss = torch.zeros((), device=self.device)
        self._is_training_round = job == "train"
        seed_device(self.device, derive_seed(seed, f"{job} dropout", server_round, client))
        recipe = self._unscheduled if data.pool else self._by_client[client % len(self._by_client)]
        if recipe.schedule != "constant" or self._by_client[0] is not self._unscheduled:
            # Fine-tuning for an evaluation keeps the full rate, or it would fade to nothing.
            self.recipe = scheduled(recipe, server_round if job == "train" else 1)
        self.load(self.initial)

    def log(self, **figures: float | Tensor) -> None:
        """Report numbers of this round's training. A run records their means as `train_NAME`."""
        for name, value in figures.items():
            if not is_figure_name(name) or len({*self.figures, name}) > MOST_FIGURES:
                raise RefusalError(
                    f"learner.log cannot take {name!r}. It takes up to {MOST_FIGURES} names of "
                    "up to 48 letters, digits and underscores, other than loss"
                )
            number = (
                value.detach() if isinstance(value, Tensor) else torch.tensor(np.float64(value))
            )
            if number.numel() != 1:
                raise RefusalError(f"learner.log takes one number for {name}, not {number.numel()}")
            self.figures[name] = number.reshape(()).clone()

    @property
    def data(self) -> ClientData:
        if self._is_sealed:
            raise RefusalError(
                "its strategy reads the examples outside `fit`, where DP-SGD adds no noise"
            )
        return self._data

    @data.setter
    def data(self, data: ClientData) -> None:
        self._data = data

    @property
    def is_sealed(self) -> bool:
        """Whether the examples can be reached only by DP-SGD, through one call of `fit`."""
        return self._is_sealed

    @contextmanager
    def sealed(self, dp_sgd: DpSgd | None = None) -> Iterator[None]:
        """Hide the data, so that whatever a half computes is post-processing of `dp_sgd`."""
        self._is_sealed, self._dp_sgd = True, dp_sgd
        try:
            yield
        finally:
            self._is_sealed, self._dp_sgd = False, None

    @contextmanager
    def for_own_use(self) -> Iterator[None]:
        """Train without noise, for a personal model that must never shape an upload."""
        was_sealed, self._is_sealed = self._is_sealed, False
        try:
            yield
        finally:
            self._is_sealed = was_sealed

    def fit(
        self,
        loss: Loss | None = None,
        *,
        parameters: Tensors | None = None,
        correction: Correction | None = None,
        examples: Examples | None = None,
        same_loss: Hashable | None = None,
        effort: float = 1,
        **recipe_changes: Any,
    ) -> int:
        """Run the optimizer from a fresh state, and return the number of steps.

        By default it trains the whole network by the task's loss on all training data, as the
        recipe says. `epochs`, if given, takes the place of the recipe's `steps` and `min_steps`.
        It never waits for the device: `mean_loss` stays there.

        Calls with an equal `same_loss` share CUDA graphs, so all that differs between their losses
        must be `in_place`. `effort` tells the simulated clock how many plain losses this one costs.
        """
        if self._is_sealed:
            return self._fit_privately(loss, parameters, correction, examples, recipe_changes)
        if "epochs" in recipe_changes:
            recipe_changes = {"steps": None, "min_steps": None} | recipe_changes
        recipe = self.recipe.model_copy(update=recipe_changes) if recipe_changes else self.recipe
        examples = self.data.train if examples is None else examples
        if self._is_training_round:
            recipe = _with_enough_steps(recipe, len(examples))
        if parameters is not None and not parameters:  # the phase of a body that is all frozen
            return 0
        self._set_training_mode()
        step = self._step(loss, parameters, correction, recipe, examples, same_loss)
        steps, seen = 0, 0
        for inputs, targets in islice(self._batches(examples, recipe), recipe.steps):
            step(inputs, targets)
            steps, seen = steps + 1, seen + len(targets)
            if steps % STEPS_AT_A_TIME == 0:
                let_others_run()
        self._count_training(steps, effort * seen, examples, recipe, parameters)
        self.mean_loss = step.total_loss / max(1, seen)
        return steps

    def loss(self, inputs: Tensor, targets: Tensor, weights: Tensors | None = None) -> Tensor:
        """Compute the task's loss. `weights` stand in for the network's own of the same names."""
        network = self.network
        outputs = functional_call(network, weights, inputs) if weights else network(inputs)
        return self.task.loss(outputs, targets)

    cross_entropy = loss  # which it is, for classes

    def usual_loss(
        self, offset: Tensor | None = None, dropout: float = 0.0, penalty: float = 0.0
    ) -> SoftmaxLoss:
        """Return the task's loss with these additions, in a form that the C kernels can take."""
        return SoftmaxLoss(self.network, offset, dropout, penalty, self.task)

    def frozen_body(self, weights: Tensors) -> nn.Module:
        """Copy the body with these weights, in evaluation mode and without gradients."""
        twin = copy_of(self.network)
        twin.load_state_dict(weights, strict=False)
        return twin.eval().requires_grad_(False).body

    def class_counts(self, examples: Examples | None = None) -> Tensor:
        """Count the examples of each class, by default those for training."""
        examples = self.data.train if examples is None else examples
        labels = examples.labels[examples.rows]
        counts = labels.new_zeros(self.layout.classes)
        return counts.index_add_(0, labels, torch.ones_like(labels))  # `bincount` waits for a GPU

    def features(self) -> tuple[Tensor, Tensor]:
        """Return the body's output for every training example, and the targets."""
        examples = self.data.train
        return self.features_of(examples), examples.labels[examples.rows]

    @torch.no_grad()
    def features_of(self, examples: Examples) -> Tensor:
        body = self.network.eval().body
        found = [body(inputs) for inputs, _ in self.scoring_batches(examples)]
        return torch.cat([torch.empty(0, self.layout.features, device=self.device), *found])

    def count_correct(self, examples: Examples, rule: DecisionRule | None = None) -> Tensor:
        return self.tally(examples, rule)["correct"]

    @torch.no_grad()
    def tally(self, examples: Examples, rule: DecisionRule | None = None) -> Tensors:
        """Return the task's tally, whose "loss" is summed over the examples."""
        predict = (WithRule(self.network, rule) if rule else self.network).eval()
        batches = ((predict(inputs), targets) for inputs, targets in self.scoring_batches(examples))
        return self.task.tally(batches, self.device)

    def scoring_batches(self, examples: Examples) -> Iterator[Batch]:
        """Yield the examples in order, and count them as scored for the simulated clock."""
        self.work.add_scoring(len(examples), runs_body=examples.features is None)
        return examples.batches(self.scoring_batch, prepare=self._prepare)

    def hardware(self) -> str:
        return self.stepper.hardware(self.recipe)

    def in_float32(self) -> AbstractContextManager[Any]:
        """Turn bf16 off, for the part of a loss that it must not round."""
        return autocast(self.recipe, self.device, enabled=False)

    def _fit_privately(
        self,
        loss: Loss | None,
        parameters: Tensors | None,
        correction: Correction | None,
        examples: Examples | None,
        recipe_changes: dict[str, Any],
    ) -> int:
        if parameters is not None and not parameters:
            return 0
        dp_sgd, self._dp_sgd = self._dp_sgd, None
        if not dp_sgd or examples is not None or recipe_changes.keys() & BATCH_KEYS:
            raise RefusalError(
                "its strategy calls `fit` twice, or with batches of its own, and DP-SGD is "
                "accounted for one pass with the run's"
            )
        if self._buffers:
            raise RefusalError("its model keeps statistics, to which DP-SGD adds no noise")
        self._set_training_mode()
        recipe = self.recipe.model_copy(update=recipe_changes)
        optimizer = optimizer_for(parameters or self._parameters, recipe, correction)
        steps = dp_sgd.fit(self.network, loss or self.loss, optimizer)
        self._count_training(steps, dp_sgd.expected_examples, self._data.train, recipe, parameters)
        return steps

    def _count_training(
        self, steps: int, seen: float, examples: Examples, recipe: Recipe, trained: Tensors | None
    ) -> None:
        runs_body = examples.features is None or recipe.augment
        trains_body = any(name.startswith("body.") for name in trained or self._parameters)
        self.work.add_training(steps, seen, runs_body, trains_body)

    def _batches(self, examples: Examples, recipe: Recipe) -> Iterator[Batch]:
        """Yield the batches of all epochs. A fixed number of steps takes as many as it needs."""
        per_epoch = recipe.drop_last and len(examples) // recipe.batch_size
        for _ in range(recipe.steps or recipe.epochs):
            batches = examples.batches(
                recipe.batch_size, self.random, recipe.augment, self._prepare
            )
            yield from islice(batches, per_epoch or None)

    def _set_training_mode(self) -> None:
        """Call the network's own `train()`, which may keep some layers in evaluation mode."""
        if not (self._has_trained and all(layer.training for layer in self._layers)):
            self.network.train()  # which costs a tenth of a step
        self._has_trained = True

    def _step(
        self,
        loss: Loss | None,
        parameters: Tensors | None,
        correction: Correction | None,
        recipe: Recipe,
        examples: Examples,
        same_loss: Hashable | None,
    ) -> Step | GraphedStep:
        trained, stepper = parameters or self._parameters, self.stepper
        if direct := stepper.direct_step(loss or self.usual_loss(), trained, recipe, correction):
            return direct
        # A method's own loss or correction holds this client's tensors, and serves it alone.
        is_own = correction or (loss and same_loss is None)
        inputs = examples.images if examples.features is None else examples.features
        reused_for = None if is_own else (self, same_loss, inputs.shape[1:])
        return stepper.autograd_step(loss or self.loss, trained, recipe, correction, reused_for)


def _with_enough_steps(recipe: Recipe, examples: int) -> Recipe:
    """Give a client `min_steps` steps if its epochs would have fewer."""
    if recipe.steps or not recipe.min_steps:
        return recipe
    batches = (math.floor if recipe.drop_last else math.ceil)(examples / recipe.batch_size)
    is_short = recipe.epochs * max(1, batches) < recipe.min_steps
    return recipe.model_copy(update={"steps": recipe.min_steps}) if is_short else recipe
