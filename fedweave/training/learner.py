"""Trains and scores a network on one client's data, for the length of one message."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedweave.core.seeding import derive_seed, random_stream
from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors, pick
from fedweave.core.transfers import copy_all, move
from fedweave.datasets.batches.examples import Batch, ClientData, Examples
from fedweave.errors import RefusalError
from fedweave.models.copying import copy_of
from fedweave.models.decision_rule import DecisionRule, WithRule
from fedweave.models.kernels.chain import NativeChain
from fedweave.models.kernels.pixels import prepared_in_c
from fedweave.models.kernels.swap import runs_natively, trains_in_bf16
from fedweave.models.network import Layout, Network
from fedweave.training.accelerators import memory_format, name_of, seed_device
from fedweave.training.direct import DirectSteps
from fedweave.training.dp_sgd import DpSgd
from fedweave.training.graphs import GraphedStep, Graphs
from fedweave.training.losses import SoftmaxLoss
from fedweave.training.mechanisms import GaussianSums
from fedweave.training.optimizers import Correction, optimizer_for
from fedweave.training.schedules import scheduled
from fedweave.training.scoring import tally
from fedweave.training.step import Loss as Loss
from fedweave.training.step import Step, autocast
from fedweave.training.streams import let_others_run
from fedweave.training.work import Work

STEPS_AT_A_TIME = 32  # that a client queues on a GPU before it lets the others run
SCORING_BATCH = 256
BATCH_KEYS = {"epochs", "steps", "min_steps", "batch_size"}


class Learner:
    """Trains and scores `network`, which may be shared by clients, one at a time."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        initial: Tensors | None = None,
        *,
        graphs: Graphs | None = None,
        scoring_batch: int = SCORING_BATCH,
    ) -> None:
        self.device = next(network.head.parameters()).device
        self.network = network.to(memory_format=memory_format(self.device))
        if recipe.compile:
            network.body.compile()
        self.layout = Layout.of(network)
        self.recipe = self._unscheduled = recipe
        self._graphs, self.scoring_batch = graphs, scoring_batch
        self._prepare = prepared_in_c if recipe.native else None
        self._live: Tensors = network.trained_state()  # a layer may set `.data`
        self._buffers = [
            (name, layer, key)
            for path, layer in network.named_modules()
            for key in layer._buffers
            if (name := f"{path}.{key}") in self._live
        ]
        self._parameters: Tensors = network.trained_parameters()
        self._in_place: Tensors = {}
        self._direct = DirectSteps()
        self._layers = list(network.modules())
        self._batch_norms = [
            layer for layer in self._layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        ]
        self._has_trained = self._is_training_round = self._is_sealed = False
        self._dp_sgd: DpSgd | None = None  # until it has been used
        self.mechanism: GaussianSums | None = None  # for a half that noises its own sums
        self.work = Work()  # since `begin`
        self.survivors = 1  # the fewest uploads that this one is sure to be summed with
        self.is_exposed = False  # whether a real device's upload travels unmasked
        self.initial = self.weights() if initial is None else self.to_device(initial)

    def compile_kernels(self, image_shape: tuple[int, int, int], channels: int) -> None:
        """Compile the C kernels that are built on first use, so that no deadline counts it."""
        if not (self.recipe.native and self.device.type == "cpu"):
            return
        optimizer_for(self._parameters, self.recipe, None)
        pixels, ones = torch.zeros(1, *image_shape, dtype=torch.uint8), [1.0] * channels
        ((images, _),) = self._scoring_batches(Examples.of(pixels, torch.zeros(1), ones, ones))
        loss = SoftmaxLoss(self.network)
        if step := self._direct.step_for(loss, self._parameters, self.recipe, None):
            step.prepare_for(images)
        elif isinstance(self.network.body, NativeChain) and not self.recipe.compile:
            self.network.body(images)

    def begin(self, data: ClientData, client: int, seed: int, server_round: int, task: str) -> None:
        """Start on a message: back to the initial weights, with this task's random streams."""
        self.data, self.client, self.server_round = data, client, server_round
        self.mechanism, self.work = None, Work()
        self.random: np.random.Generator = random_stream(seed, task, server_round, client)
        self.mean_loss = torch.zeros((), device=self.device)
        self._is_training_round = task == "train"
        seed_device(self.device, derive_seed(seed, f"{task} dropout", server_round, client))
        if self._unscheduled.schedule != "constant":
            # Fine-tuning for an evaluation keeps the full rate, or it would fade to nothing.
            self.recipe = scheduled(self._unscheduled, server_round if task == "train" else 1)
        self.load(self.initial)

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

    def to_device(self, tensors: Tensors) -> Tensors:
        return dict(zip(tensors, move(list(tensors.values()), self.device), strict=True))

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        """Overwrite the tensors that `weights` names, and keep the others."""
        self._follow_buffers()
        for name, tensor in weights.items():
            if tensor.shape != self._live[name].shape:
                raise ValueError(f"{name} has shape {tensor.shape}, not {self._live[name].shape}")
        copy_all([self._live[name] for name in weights], list(weights.values()))

    @torch.no_grad()
    def weights(self, names: Iterable[str] | None = None) -> Tensors:
        """Copy the named tensors, or all of them."""
        self._follow_buffers()
        chosen = self._live if names is None else pick(self._live, names)
        copies = {name: tensor.new_empty(tensor.shape) for name, tensor in chosen.items()}
        copy_all(list(copies.values()), list(chosen.values()))
        return copies

    def parameters(self, names: Iterable[str]) -> Tensors:
        """Return the trainable tensors among `names`, themselves and not copies."""
        return {name: self._parameters[name] for name in names if name in self._parameters}

    def in_place(self, name: str, tensor: Tensor) -> Tensor:
        """Copy a tensor of a loss to where a CUDA graph finds it again for the next client."""
        return self._in_place.setdefault(name, torch.empty_like(tensor)).copy_(tensor)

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

        By default it trains the whole network by cross-entropy on all training data, as the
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
        for images, labels in islice(self._batches(examples, recipe), recipe.steps):
            step(images, labels)
            steps, seen = steps + 1, seen + len(labels)
            if steps % STEPS_AT_A_TIME == 0:
                let_others_run()
        self._count_training(steps, effort * seen, examples, recipe, parameters)
        self.mean_loss = step.total_loss / max(1, seen)
        return steps

    def cross_entropy(
        self, images: Tensor, labels: Tensor, weights: Tensors | None = None
    ) -> Tensor:
        """Compute the usual loss. `weights` stand in for the network's own of the same names."""
        if weights:
            return cross_entropy(torch.func.functional_call(self.network, weights, images), labels)
        return cross_entropy(self.network(images), labels)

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
        """Return the body's output for every training example, and the labels."""
        examples = self.data.train
        return self.features_of(examples), examples.labels[examples.rows]

    @torch.no_grad()
    def features_of(self, examples: Examples) -> Tensor:
        body = self.network.eval().body
        found = [body(images) for images, _ in self._scoring_batches(examples)]
        return torch.cat([torch.empty(0, self.layout.features, device=self.device), *found])

    def count_correct(self, examples: Examples, rule: DecisionRule | None = None) -> Tensor:
        return self.tally(examples, rule)["correct"]

    def tally(self, examples: Examples, rule: DecisionRule | None = None) -> Tensors:
        classifier = (WithRule(self.network, rule) if rule else self.network).eval()
        return tally(classifier, self._scoring_batches(examples), self.layout.classes, self.device)

    def hardware(self) -> str:
        """Name the device and the kernels, as in "NVIDIA H200 (float32, CUDA graphs)"."""
        precision, kernels = self.recipe.precision, "torch's kernels"
        if precision == "tf32" and self.device.type != "cuda":
            precision = "float32"
        if self._graphs:
            kernels = "CUDA graphs"
        elif self.recipe.compile:
            kernels = "torch.compile"
        elif self.device.type == "cpu" and precision == "float32" and runs_natively(self.network):
            precision, kernels = "bf16" if trains_in_bf16(self.network) else precision, "C kernels"
        return f"{name_of(self.device)} ({precision}, {kernels})"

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
        steps = dp_sgd.fit(self.network, loss or self.cross_entropy, optimizer)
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

    def _scoring_batches(self, examples: Examples) -> Iterator[Batch]:
        self.work.add_scoring(len(examples), runs_body=examples.features is None)
        return examples.batches(self.scoring_batch, prepare=self._prepare)

    def _follow_buffers(self) -> None:
        """Look the buffers up again, since a `forward` may have assigned new tensors to them."""
        for name, layer, key in self._buffers:
            self._live[name] = getattr(layer, key)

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
        """Choose the quickest of three kinds of step."""
        trained, usual = parameters or self._parameters, loss or SoftmaxLoss(self.network)
        if type(usual) is SoftmaxLoss and (
            direct := self._direct.step_for(usual, trained, recipe, correction)
        ):
            return direct
        optimizer = optimizer_for(trained, recipe, correction)
        unfrozen = [layer for layer in self._batch_norms if layer.training]
        step = Step(loss or self.cross_entropy, optimizer, unfrozen, self.device, self.network.taps)
        # A method's own loss or correction holds this client's tensors, and serves it alone.
        is_own = correction or (loss and same_loss is None)
        inputs = examples.images if examples.features is None else examples.features
        reused_for = None if is_own else (self, same_loss, inputs.shape[1:])
        return self._graphs.graphed(step, reused_for) if self._graphs else step


def _with_enough_steps(recipe: Recipe, examples: int) -> Recipe:
    """Give a client `min_steps` steps if its epochs would have fewer."""
    if recipe.steps or not recipe.min_steps:
        return recipe
    batches = (math.floor if recipe.drop_last else math.ceil)(examples / recipe.batch_size)
    is_short = recipe.epochs * max(1, batches) < recipe.min_steps
    return recipe.model_copy(update={"steps": recipe.min_steps}) if is_short else recipe
