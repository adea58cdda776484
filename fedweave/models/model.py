"""Builds a run's starting network from the `model.*` keys, and saves and restores its weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from fedweave.core.seeding import derive_seed
from fedweave.core.settings.framing import Framing
from fedweave.core.settings.inputs import ModelSettings, PixelRange, TaskName
from fedweave.core.tensors import Tensors, omit
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.images import ImageShape
from fedweave.datasets.inputs import Images, Inputs, Shape, inputs_of
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import UsageError
from fedweave.models.adaptation import adapt
from fedweave.models.architectures import ARCHITECTURES, Architecture, Dimensions
from fedweave.models.backbones import backbone_folder, build_backbone, describe_backbone
from fedweave.models.decision_rule import DecisionRule
from fedweave.models.heads import Heads
from fedweave.models.kernels.folding import fold, fold_weights, unfold
from fedweave.models.libraries.base import Backbone
from fedweave.models.named import described, find_architecture, import_callable
from fedweave.models.network import Frame, Network, Resize
from fedweave.models.pretrained import (
    Pretrained,
    fetch_pretrained,
    load_pretrained,
    normalization,
)
from fedweave.models.saved import ModelMetadata, read_model_file
from fedweave.models.taps import Taps
from fedweave.models.tuning import digest_of, freeze_body
from fedweave.store.tensor_files import save_tensors


@dataclass(frozen=True)
class Model:
    settings: ModelSettings
    architecture: Architecture
    network: Network
    initial: Tensors
    initial_unfolded: Tensors
    inputs: Inputs
    classes: tuple[str, ...]  # or the labels, or the targets
    mean: tuple[float, ...]
    std: tuple[float, ...]
    lost_statistics: bool  # pretrained with BatchNorm, now run with GroupNorm
    notes: tuple[str, ...]  # what was chosen or left out, for a new run to say
    why_untrainable: str | None
    pixel_range: PixelRange | None = None  # black and white, in images of more than 8 bits
    backbone: Backbone | None = None
    task: TaskName = "classes"
    encoding: Encoding | None = None
    reading: dict[str, Any] = field(default_factory=dict)  # the keys that name a table's columns

    @property
    def data(self) -> DataMetadata:
        """What it takes and gives."""
        shape = self.inputs.shape
        return DataMetadata(self.classes, shape, "", self.pixel_range, self.task, self.encoding)

    @property
    def image_shape(self) -> ImageShape:
        """The shape of a model that is known to take images."""
        return cast(ImageShape, self.inputs.shape)

    @cached_property
    def frozen(self) -> str | None:
        """The hash of the frozen weights, if there are any."""
        if not self.network.frozen:
            return None
        return digest_of(omit(self.starting_weights(), self.stock_weights({})))

    def starting_weights(self) -> Tensors:
        """Return the starting weights of the whole plain network, and of any adapters."""
        return self._as_stock(self.initial_unfolded) | self.stock_weights({})

    def stock_weights(self, weights: Tensors, exact_scores: bool = False) -> Tensors:
        """Return what is trained, under the names and in the shapes of the plain network.

        SqueezeNet's head is shifted to suit torchvision's, unless a rule needs the `exact_scores`.
        Only a softmax is blind to that shift, so other tasks keep their scores too.
        """
        on_host = {name: tensor.cpu() for name, tensor in (self.initial | weights).items()}
        return self._as_stock(unfold(self.network, on_host, self.initial_unfolded), exact_scores)

    def from_stock(self, weights: Tensors) -> Tensors:
        """Undo `stock_weights`."""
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
        metadata = ModelMetadata.model_construct(
            model=settings.name,
            norm=settings.norm,
            args=settings.args or None,
            classes=self.classes,
            task=self.task,
            encoding=self.encoding,
            reading=self.reading,
            mean=self.mean,
            std=self.std,
            size=settings.size,
            framing=settings.framing,
            stem=settings.stem,
            fold=settings.fold and not self.frozen,
            head=settings.head if self.network.taps else None,
            rule=rule.import_path if rule else None,
            pixel_range=self.pixel_range,
            backbone=self.backbone,
            frozen=self.frozen,
            round=server_round,
        ).model_dump() | {self.inputs.shape_key: self.inputs.shape, "kind": "model"}
        tensors = self.stock_weights(weights, exact_scores=rule is not None)
        save_tensors(path, tensors | (rule.file_tensors() if rule else {}), metadata, durable)

    def save_starting_weights(self, path: Path) -> None:
        save_tensors(path, self.starting_weights(), self.backbone_metadata() | {"kind": "weights"})

    def backbone_metadata(self) -> dict[str, object]:
        """Return what must go with the starting weights to build the network without the hub."""
        return {"backbone": self.backbone.model_dump()} if self.backbone else {}

    def _as_stock(self, whole: Tensors, exact_scores: bool = False) -> Tensors:
        if (
            (stock_head := self.architecture.stock_head)
            and not exact_scores
            and self.task == "classes"
        ):
            weight, bias = stock_head(whole["head.weight"], whole["head.bias"])
            whole = whole | {"head.weight": weight, "head.bias": bias}
        return {self._stock_name(name): tensor for name, tensor in whole.items()}

    def _stock_name(self, name: str) -> str:
        part, _, rest = name.partition(".")
        return rest if part == "body" else f"{self.architecture.head}.{rest}"


def model_for(
    settings: ModelSettings,
    data: DataMetadata,
    seed: int,
    start: Pretrained | None = None,
    backbone: Backbone | None = None,
) -> Model:
    """Build a starting model that knows its task, and how its data is encoded."""
    model = build_model(settings, data.shape, data.classes, seed, start, backbone)
    return replace(model, pixel_range=data.pixel_range, task=data.task, encoding=data.encoding)


def build_model(
    settings: ModelSettings,
    shape: Shape,
    classes: tuple[str, ...],
    seed: int,
    start: Pretrained | None = None,
    backbone: Backbone | None = None,
) -> Model:
    """Build a run's starting model. `start` replaces the weights that the settings name.

    A run that is under way gives its `backbone`, which is then not described or checked anew.
    """
    architecture, pretrained, backbone = _find_parts(settings, start, backbone)
    _check_takes(architecture, inputs := inputs_of(shape), settings)
    needs_colour = bool(architecture.imagenet_weights or backbone)
    dims = Dimensions(_as_seen(inputs, settings, needs_colour), len(classes))
    channels = dims.channels if isinstance(inputs, Images) else 1  # others are scaled already
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initial weights"))
        module = architecture.build(dims, settings)
        known = architecture.head
        heads, notes = (Heads(known), []) if known else adapt(module, dims, settings)
        lost_statistics = False
        if pretrained:
            lost_statistics, said = load_pretrained(
                module, heads.names, pretrained, settings, classes
            )
            notes += said
        mean, std = normalization(settings, architecture, backbone or pretrained, channels)
        network = _split(module, heads, settings)
        if framing := Framing.of(settings.framing):
            module.register_forward_pre_hook(Frame(framing, mean, std), prepend=True)
        elif settings.size:
            module.register_forward_pre_hook(Resize(settings.size), prepend=True)
        unfolded = dict(network.state_dict())
        if not (settings.is_imported or backbone):  # others' code may reach into its convolutions
            _try_and_fold(network, dims, settings)
        if settings.tune != "all":
            freeze_body(network, settings, pretrained.adapters if pretrained else {}, inputs)
    initial = {name: tensor.detach().clone() for name, tensor in network.trained_state().items()}
    return Model(
        settings,
        replace(architecture, head=heads.main),
        network,
        initial,
        unfolded,
        inputs,
        classes,
        mean,
        std,
        lost_statistics,
        tuple(notes),
        heads.why_untrainable,
        backbone=backbone,
    )


def restore_model(metadata: ModelMetadata, file: Path) -> tuple[Model, DecisionRule | None]:
    """Restore what was saved in `file`, as a plain network. It imports `metadata.imports`."""
    saved, state, _ = read_model_file(file)
    stated = {"mean": list(metadata.mean), "std": list(metadata.std), "pretrained": str(file)}
    settings = metadata.settings.model_copy(update=stated)
    if settings.is_backbone and not metadata.backbone:
        raise UsageError(f"{file} does not say how to build {metadata.model}.")
    start = Pretrained({"": saved}, backbone=metadata.backbone)
    model = replace(model_for(settings, metadata.data, 0, start), reading=metadata.reading)
    # Pretrained weights may come without a head, but these must not.
    built = model.stock_weights({}, exact_scores=bool(metadata.rule))
    if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in built.items()}:
        raise UsageError(f"{file} does not hold the weights of {metadata.model} for its classes.")
    if not metadata.rule:
        return model, None
    function = import_callable(metadata.rule, f"The decision rule {metadata.rule}")
    return model, DecisionRule(function, state)


def _find_parts(
    settings: ModelSettings, start: Pretrained | None, known: Backbone | None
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
    backbone = (start and start.backbone) or known or describe_backbone(name)
    folder = None if start else backbone_folder(name)
    build = partial(build_backbone, backbone, folder, strict=not known)
    return Architecture(build, head="head"), start, backbone


def _check_takes(architecture: Architecture, inputs: Inputs, settings: ModelSettings) -> None:
    if inputs.kind not in architecture.takes:
        suited = [name for name, each in ARCHITECTURES.items() if inputs.kind in each.takes]
        raise UsageError(
            f"model={settings.name} cannot take {inputs.describe_encoded()}. "
            f"Choose from {', '.join(suited)}, or name your own as module.Class."
        )


def _as_seen(inputs: Inputs, settings: ModelSettings, needs_colour: bool) -> Inputs:
    """Bring images to `model.size`, and repeat grey ones so that pretrained weights fit."""
    if not isinstance(inputs, Images):
        return inputs
    height, width = (settings.size,) * 2 if settings.size else inputs.shape[:2]
    return Images((height, width, 3 if needs_colour else inputs.shape[2]))


def _split(module: nn.Module, heads: Heads, settings: ModelSettings) -> Network:
    network = Network(module, heads.main)
    network.head.requires_grad_()  # the `train()` of `module` no longer reaches it
    if heads.is_wrapped or heads.needs_two_images:
        slot, *sides = map(module.get_submodule, heads.names)
        network.taps = Taps(module, slot, sides, settings.side_weight, heads.needs_two_images)
    return network


@torch.no_grad()
def _try_and_fold(network: Network, dims: Dimensions, settings: ModelSettings) -> None:
    sample = torch.zeros(1, *dims.inputs.network_shape)
    try:
        if settings.fold and settings.tune == "all":
            fold(network, sample)
        else:
            network.eval()(sample)
    except RuntimeError as error:
        raise UsageError(
            f"model={settings.name} cannot take {dims.width}×{dims.height} images: "
            f"{described(error)}. Raise {'model' if settings.size else 'dataset'}.size."
        ) from error
