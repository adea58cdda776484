"""From the `model.*` keys to a run's starting network, and from its weights to a saved file."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from fedweave.errors import UsageError
from fedweave.kernels.folding import fold, fold_weights, unfold
from fedweave.models.adaptation import adapt
from fedweave.models.architectures import Architecture, Task
from fedweave.models.backbones import Backbone, build_backbone, find_backbone
from fedweave.models.decision_rule import DecisionRule
from fedweave.models.heads import Heads
from fedweave.models.named import described, find_architecture, import_callable
from fedweave.models.network import Network, Resize
from fedweave.models.pretrained import (
    Pretrained,
    fetch_pretrained,
    load_pretrained,
    normalization,
)
from fedweave.models.saved import ModelFacts, read_model_file
from fedweave.models.taps import Taps
from fedweave.models.tuning import digest_of, freeze_body
from fedweave.seeding import derive_seed
from fedweave.settings.inputs import ModelSettings, PixelRange
from fedweave.storage import save_tensors
from fedweave.tensors import Tensors, omit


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
    backbone: Backbone | None = None

    @cached_property
    def frozen(self) -> str | None:
        """The hash of the frozen weights, if there are any."""
        if not self.network.frozen:
            return None
        return digest_of(omit(self.starting_weights(), self.stock_weights({})))

    def starting_weights(self) -> Tensors:
        """Those of the whole plain network, and of any adapters."""
        return self._as_stock(self.initial_unfolded) | self.stock_weights({})

    def stock_weights(self, weights: Tensors, exact_scores: bool = False) -> Tensors:
        """What is trained, under the names and in the shapes of the plain network.

        SqueezeNet's head is shifted to suit torchvision's, unless a rule needs the `exact_scores`.
        """
        on_host = {name: tensor.cpu() for name, tensor in (self.initial | weights).items()}
        return self._as_stock(unfold(self.network, on_host, self.initial_unfolded), exact_scores)

    def from_stock(self, weights: Tensors) -> Tensors:
        """The way back from `stock_weights`."""
        own = {name: weights[self._stock_name(name)] for name in self.initial}
        folded = fold_weights(self.network, own)
        return {name: folded[name].reshape(like.shape) for name, like in self.initial.items()}

    def save(
        self,
        weights: Tensors,
        path: Path,
        server_round: int,
        rule: DecisionRule | None = None,
        durable: bool = True,
    ) -> None:
        settings = self.settings
        facts = ModelFacts.model_construct(
            model=settings.name,
            norm=settings.norm,
            args=settings.args or None,
            image_shape=self.image_shape,
            classes=self.classes,
            mean=self.mean,
            std=self.std,
            size=settings.size,
            stem=settings.stem,
            fold=settings.fold and not self.frozen,
            head=settings.head if self.network.taps else None,
            rule=rule.import_path if rule else None,
            pixel_range=self.pixel_range,
            backbone=self.backbone,
            frozen=self.frozen,
            round=server_round,
        ).model_dump(exclude_defaults=True)
        tensors = self.stock_weights(weights, exact_scores=rule is not None)
        save_tensors(path, tensors | (rule.file_tensors() if rule else {}), facts, durable)

    def backbone_facts(self) -> dict[str, object]:
        """What must go with the starting weights, for the network to be built without the hub."""
        return {"backbone": self.backbone.model_dump()} if self.backbone else {}

    def _as_stock(self, whole: Tensors, exact_scores: bool = False) -> Tensors:
        if (stock_head := self.architecture.stock_head) and not exact_scores:
            weight, bias = stock_head(whole["head.weight"], whole["head.bias"])
            whole = whole | {"head.weight": weight, "head.bias": bias}
        return {self._stock_name(name): tensor for name, tensor in whole.items()}

    def _stock_name(self, name: str) -> str:
        part, _, rest = name.partition(".")
        return rest if part == "body" else f"{self.architecture.head}.{rest}"


def build_model(
    settings: ModelSettings,
    image_shape: tuple[int, int, int],
    classes: tuple[str, ...],
    seed: int,
    start: Pretrained | None = None,
) -> Model:
    """`start` takes the place of the weights that the settings name."""
    architecture, pretrained, backbone = _find_parts(settings, start)
    height, width = (settings.size,) * 2 if settings.size else image_shape[:2]
    # Grey images are repeated, so that pretrained weights fit.
    channels = 3 if architecture.imagenet_weights or backbone else image_shape[2]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        task = Task(height, width, channels, len(classes))
        module = architecture.build(task, settings)
        known = architecture.head
        heads, notes = (Heads(known), []) if known else adapt(module, task, settings)
        lost_statistics = False
        if pretrained:
            lost_statistics, said = load_pretrained(
                module, heads.names, pretrained, settings, classes
            )
            notes += said
        network = _split(module, heads, settings)
        unfolded = dict(network.state_dict())
        if not (settings.is_imported or backbone):  # others' code may reach into its convolutions
            _try_and_fold(network, task, settings)
        if settings.tune != "all":
            freeze_body(network, settings, pretrained.adapters if pretrained else {})
    initial = {name: tensor.detach().clone() for name, tensor in network.trained_state().items()}
    mean, std = normalization(settings, architecture, backbone or pretrained, channels)
    return Model(
        settings,
        replace(architecture, head=heads.main),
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
        backbone=backbone,
    )


def restore_model(facts: ModelFacts, file: Path) -> tuple[Model, DecisionRule | None]:
    """What was saved in `file`, as a plain network. It imports `facts.imports`."""
    saved, state, _ = read_model_file(file)
    stated = {"mean": list(facts.mean), "std": list(facts.std), "pretrained": str(file)}
    settings = facts.settings.model_copy(update=stated)
    if settings.is_backbone and not facts.backbone:
        raise UsageError(f"{file} does not say how to build {facts.model}.")
    start = Pretrained({"": saved}, backbone=facts.backbone)
    model = build_model(settings, facts.image_shape, facts.classes, 0, start)
    # Pretrained weights may come without a head, but these must not.
    built = model.stock_weights({}, exact_scores=bool(facts.rule))
    if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in built.items()}:
        raise UsageError(f"{file} does not hold the weights of {facts.model} for its classes.")
    if not facts.rule:
        return model, None
    function = import_callable(facts.rule, f"The decision rule {facts.rule}")
    return model, DecisionRule(function, state)


def _find_parts(
    settings: ModelSettings, start: Pretrained | None
) -> tuple[Architecture, Pretrained | None, Backbone | None]:
    name = settings.name
    if settings.norm and name != "resnet18":
        raise UsageError(f"model.norm is for resnet18 only, not for {name}.")
    if settings.stem != "imagenet" and name not in ("resnet18", "squeezenet"):
        raise UsageError(f"model.stem is for resnet18 and squeezenet only, not for {name}.")
    architecture = None if settings.is_backbone else find_architecture(settings)
    if (not architecture or architecture.head) and (settings.args or settings.head):
        raise UsageError(f"model={name} takes no model.args and no model.head.")
    if settings.pretrained and not start:
        imagenet_weights = architecture.imagenet_weights if architecture else None
        start = fetch_pretrained(settings.pretrained, name, imagenet_weights)
    if architecture:
        return architecture, start, None
    backbone, folder = (start.backbone, None) if start and start.backbone else find_backbone(name)
    build = partial(build_backbone, backbone, None if start else folder)
    return Architecture(build, head="head"), start, backbone


def _split(module: nn.Module, heads: Heads, settings: ModelSettings) -> Network:
    network = Network(module, heads.main)
    network.head.requires_grad_()  # the `train()` of `module` no longer reaches it
    if heads.is_wrapped or heads.needs_two_images:
        slot, *sides = map(module.get_submodule, heads.names)
        network.taps = Taps(module, slot, sides, settings.side_weight, heads.needs_two_images)
    if settings.size:
        module.register_forward_pre_hook(Resize(settings.size), prepend=True)
    return network


@torch.no_grad()
def _try_and_fold(network: Network, task: Task, settings: ModelSettings) -> None:
    sample = torch.zeros(1, task.channels, task.height, task.width)
    try:
        if settings.fold and settings.tune == "all":
            fold(network, sample)
        else:
            network.eval()(sample)
    except RuntimeError as error:
        raise UsageError(
            f"model={settings.name} cannot take {task.width}×{task.height} images: "
            f"{described(error)}. Raise {'model' if settings.size else 'dataset'}.size."
        ) from error
