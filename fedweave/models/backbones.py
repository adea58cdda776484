"""Builds pretrained backbones of timm and of transformers, under a linear head of ours.

Only their libraries' own code runs.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.core.settings.framing import Framing
from fedweave.core.settings.inputs import ModelSettings
from fedweave.errors import UsageError, require_extra, system_fault
from fedweave.models.architectures import Dimensions
from fedweave.models.hub import hub_file
from fedweave.models.libraries import of_timm, of_transformers
from fedweave.models.libraries.base import (
    CONFIG,
    PROCESSORS,
    RGB,
    WEIGHTS,
    Backbone,
)
from fedweave.models.named import described
from fedweave.models.preprocessing import Processor, measure, measure_framing

EXTRAS = {"timm": ("timm", "timm"), "hf": ("transformers", "hf")}  # the module, and its extra


def backbone_folder(name: str) -> Path:
    """Find the folder that holds the weights of `model=name`, and download it if need be."""
    library, _, source = name.partition(":")
    require_extra(*EXTRAS[library], f"model={name}")
    folder = Path(source) if Path(source).is_absolute() else _download(name, library, source)
    if not (folder / CONFIG).is_file():
        raise UsageError(f"model={name} should be a folder with {CONFIG} and {WEIGHTS[0]} in it.")
    return folder


def describe_backbone(name: str) -> Backbone:
    """Ask the library how `model=name` is built, and measure what its processor does."""
    return _describe(name, _configs_of(name))


def framing_of_backbone(name: str) -> Framing:
    """Measure how the processor of `model=name` resizes and crops an image."""
    return _framing(name, _configs_of(name))


def _configs_of(name: str) -> tuple[bytes, ...]:
    """Read what the measurements depend on. A comparison asks for them several times a run."""
    folder = backbone_folder(name)
    files = [folder / each for each in (CONFIG, *PROCESSORS)]
    with _refusing(name):
        return tuple(file.read_bytes() if file.is_file() else b"" for file in files)


@lru_cache
def _describe(name: str, _configs: tuple[bytes, ...]) -> Backbone:
    built_from, processor = _ask_library(name)
    with _refusing(name):
        return Backbone(config=built_from, **asdict(measure(processor)))


@lru_cache
def _framing(name: str, _configs: tuple[bytes, ...]) -> Framing:
    _, processor = _ask_library(name)
    with _refusing(name):
        return measure_framing(processor)


def _ask_library(name: str) -> tuple[dict[str, Any], Processor]:
    folder = backbone_folder(name)
    library, _, source = name.partition(":")
    with _refusing(name):
        config = json.loads((folder / CONFIG).read_bytes())
        if ("model_type" in config) != (library == "hf"):
            other = "hf" if library == "timm" else "timm"
            raise UsageError(f"model={name} is not for that library. Try model={other}:{source}.")
        return of_timm.read(folder) if library == "timm" else of_transformers.read(folder)


def build_backbone(
    backbone: Backbone,
    weights: Path | None,
    dims: Dimensions,
    settings: ModelSettings,
    strict: bool = True,
) -> nn.Module:
    """Build the network, with random weights unless it is given their folder.

    If `strict`, the folder must hold every weight of the body, and no layer that the body lacks.
    """
    library = settings.name.partition(":")[0]
    require_extra(*EXTRAS[library], f"model={settings.name}")
    with _refusing(settings.name), torch.random.fork_rng(devices=[]):
        build = of_timm.build if library == "timm" else of_transformers.build
        body, missing, unused = build(backbone, weights, dims)
        if strict and missing:
            raise ValueError(f"its weights lack {min(missing)} ({len(missing)} such tensors)")
        if strict and unused:
            raise ValueError(f"its {CONFIG} has no place for its weight {min(unused)}")
    if backbone.channels != RGB:
        body.register_forward_pre_hook(ReorderChannels(backbone.channels))
    try:
        with torch.no_grad():
            _, features = body.eval()(torch.zeros(1, 3, dims.height, dims.width)).shape
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={settings.name} cannot take {dims.width}×{dims.height} colour images: "
            f"{described(error)}. It was trained at model.size={backbone.size}."
        ) from error
    return nn.Sequential(OrderedDict(backbone=body, head=nn.Linear(features, dims.outputs)))


def _download(name: str, library: str, source: str) -> Path:
    repository = of_timm.repository(name, source) if library == "timm" else source
    files = [CONFIG, WEIGHTS[0], *([PROCESSORS[0]] if library == "hf" else [])]
    try:
        folder = hub_file(repository, CONFIG).parent
        hub_file(repository, *WEIGHTS, revision=folder.name)
        if library == "hf":
            hub_file(repository, *PROCESSORS, revision=folder.name)
    except Exception as error:  # the hub's client raises those of several libraries
        raise UsageError(
            f"model={name} could not be downloaded ({described(error)}).\n"
            f"Check the name. Or put {', '.join(files)} from https://huggingface.co/{repository} "
            f"into a folder, and use model={library}:./FOLDER."
        ) from error
    return folder


@dataclass(frozen=True)
class ReorderChannels:
    """Gives a network the colours in its own order, as a forward pre-hook."""

    channels: tuple[int, ...]

    def __call__(self, _body: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.stack([inputs[0][:, channel] for channel in self.channels], dim=1)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it is not our code
        if isinstance(error, UsageError) or system_fault(error):
            raise
        raise UsageError(f"model={name} cannot be loaded: {described(error)}.") from error
