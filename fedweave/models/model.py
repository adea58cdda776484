"""From the `model.*` keys to a run's starting network, and from its weights to a saved file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import torch
from annotated_types import Le
from pydantic import BaseModel, JsonValue
from torch import nn

from fedweave.errors import UsageError
from fedweave.kernels.folding import fold, unfold
from fedweave.models.adaptation import adapt
from fedweave.models.architectures import Architecture, Task
from fedweave.models.decision_rule import DecisionRule, split_file_tensors
from fedweave.models.heads import Heads
from fedweave.models.named import described, find_architecture, import_callable
from fedweave.models.network import Network
from fedweave.models.pretrained import fetch_pretrained, load_pretrained, normalization
from fedweave.models.taps import Taps
from fedweave.seeding import derive_seed
from fedweave.settings.inputs import LONGEST_SIDE, ModelSettings, PixelRange
from fedweave.settings.values import Count
from fedweave.storage import load_tensors, save_tensors
from fedweave.tensors import Tensors

Side = Annotated[Count, Le(LONGEST_SIDE)]


class ModelFacts(BaseModel):
    """What a saved model says of itself: enough to build its network again."""

    model: str
    norm: Literal["batch", "group"] | None
    args: dict[str, JsonValue] | None = None
    image_shape: tuple[Side, Side, Literal[1, 3]]
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fold: bool = True  # the file holds whole kernels either way
    head: str | None = None  # if the user had to choose
    rule: str | None = None  # the import path of a decision rule
    pixel_range: PixelRange | None = None

    @property
    def settings(self) -> ModelSettings:
        return ModelSettings(
            name=self.model, norm=self.norm, head=self.head, args=self.args, fold=self.fold
        )

    @property
    def imports(self) -> list[str]:
        """The import paths of the code that loading it runs."""
        return [path for path in (self.settings.is_imported and self.model, self.rule) if path]


@dataclass(frozen=True)
class Model:
    settings: ModelSettings
    architecture: Architecture
    network: Network
    initial: Tensors
    initial_unfolded: Tensors
    image_shape: tuple[int, int, int]
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    lost_statistics: bool  # pretrained with BatchNorm, now run with GroupNorm
    notes: tuple[str, ...]  # what was chosen or left out, for a new run to say
    obstacle_to_training: str | None
    pixel_range: PixelRange | None = None  # black and white, in images of more than 8 bits

    def stock_weights(self, weights: Tensors, exact_scores: bool = False) -> Tensors:
        """`weights` under the names and in the shapes of the plain network, as in torchvision.

        SqueezeNet's head is shifted to suit torchvision's, unless a rule needs the `exact_scores`.
        """
        architecture = self.architecture
        on_host = {name: tensor.cpu() for name, tensor in (self.initial | weights).items()}
        whole = unfold(self.network, on_host, self.initial_unfolded)
        if architecture.stock_head and not exact_scores:
            weight, bias = architecture.stock_head(whole["head.weight"], whole["head.bias"])
            whole |= {"head.weight": weight, "head.bias": bias}
        prefixes = {"body": "", "head": f"{architecture.head}."}
        return {
            prefixes[name.partition(".")[0]] + name.partition(".")[2]: tensor
            for name, tensor in whole.items()
        }

    def save(
        self, weights: Tensors, path: Path, server_round: int, rule: DecisionRule | None = None
    ) -> None:
        facts = ModelFacts.model_construct(
            model=self.settings.name,
            norm=self.settings.norm,
            args=self.settings.args or None,
            image_shape=self.image_shape,
            classes=self.classes,
            mean=self.mean,
            std=self.std,
            fold=self.settings.fold,
            head=self.settings.head if self.network.taps else None,
            rule=rule.import_path if rule else None,
            pixel_range=self.pixel_range,
        ).model_dump(exclude_defaults=True)
        tensors = self.stock_weights(weights, exact_scores=rule is not None)
        rule_tensors = rule.file_tensors() if rule else {}
        save_tensors(path, tensors | rule_tensors, facts | {"round": server_round})


def build_model(
    settings: ModelSettings, image_shape: tuple[int, int, int], classes: tuple[str, ...], seed: int
) -> Model:
    if settings.norm and settings.name != "resnet18":
        raise UsageError(f"model.norm is for resnet18 only, not for {settings.name}.")
    architecture = find_architecture(settings)
    if architecture.head and (settings.args or settings.head):
        raise UsageError(f"model={settings.name} takes no model.args and no model.head.")
    height, width, channels = image_shape
    if architecture.imagenet_weights:
        channels = 3  # grey images are repeated, so that the weights fit torchvision's network
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        task = Task(height, width, channels, len(classes))
        module = architecture.build(task, settings)
        known = architecture.head
        heads, notes = (Heads(known), []) if known else adapt(module, task, settings)
    architecture = replace(architecture, head=heads.main)
    pretrained, lost_statistics = None, False
    if settings.pretrained:
        pretrained = fetch_pretrained(
            settings.pretrained, settings.name, architecture.imagenet_weights
        )
        lost_statistics, said = load_pretrained(module, heads.names, pretrained, settings, classes)
        notes += said
    network = _split(module, heads, settings)
    unfolded = dict(network.state_dict())
    if not settings.is_imported:  # the user's code may reach into its convolutions
        _try_and_fold(network, task, settings)
    initial = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    mean, std = normalization(settings, architecture, pretrained, channels)
    return Model(
        settings,
        architecture,
        network,
        initial,
        unfolded,
        image_shape,
        classes,
        mean,
        std,
        lost_statistics,
        tuple(notes),
        heads.obstacle_to_training,
    )


def restore_model(facts: ModelFacts, file: Path) -> tuple[Model, DecisionRule | None]:
    """What was saved in `file`. It imports `facts.imports`."""
    settings = facts.settings.model_copy(update={"pretrained": str(file)})
    model = build_model(settings, facts.image_shape, facts.classes, seed=0)
    # Pretrained weights may come without a head, but these must not.
    saved, state = split_file_tensors(load_tensors(file)[0])
    built = model.stock_weights({}, exact_scores=bool(facts.rule))
    if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in built.items()}:
        raise UsageError(f"{file} does not hold the weights of {facts.model} for its classes.")
    if not facts.rule:
        return model, None
    function = import_callable(facts.rule, f"The decision rule {facts.rule}")
    return model, DecisionRule(function, state)


def _split(module: nn.Module, heads: Heads, settings: ModelSettings) -> Network:
    network = Network(module, heads.main)
    network.head.requires_grad_()  # the `train()` of `module` no longer reaches it
    if heads.is_wrapped or heads.needs_two_images:
        slot, *sides = map(module.get_submodule, heads.names)
        network.taps = Taps(module, slot, sides, settings.side_weight, heads.needs_two_images)
    return network


@torch.no_grad()
def _try_and_fold(network: Network, task: Task, settings: ModelSettings) -> None:
    sample = torch.zeros(1, task.channels, task.height, task.width)
    try:
        if settings.fold:
            fold(network, sample)
        else:
            network.eval()(sample)
    except RuntimeError as error:
        raise UsageError(
            f"model={settings.name} cannot take {task.width}×{task.height} images: "
            f"{described(error)}. Raise dataset.size."
        ) from error
