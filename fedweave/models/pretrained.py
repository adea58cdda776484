"""Fetches the weights that `model.pretrained` names, with the normalization that they expect."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.errors import UsageError
from fedweave.models.architectures import Architecture
from fedweave.models.decision_rule import split_file_tensors
from fedweave.models.named import WITH_SIDE_HEADS
from fedweave.settings.inputs import ModelSettings
from fedweave.storage import load_tensors
from fedweave.tensors import Tensors

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Pretrained:
    weights: Tensors
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    classes: tuple[str, ...] | None = None


def fetch_pretrained(source: str, model: str, imagenet_weights: str | None) -> Pretrained:
    if source == "imagenet":
        return _from_torchvision(model, imagenet_weights)
    if source.startswith("hf:"):
        return _from_hub(source.removeprefix("hf:"))
    if not Path(source).is_file():
        raise UsageError(f"model.pretrained={source} is not a file, nor imagenet, nor hf:REPO.")
    return _from_file(Path(source))


def load_pretrained(
    module: nn.Module,
    head: str,
    pretrained: Pretrained,
    settings: ModelSettings,
    classes: tuple[str, ...],
) -> bool:
    """Load the whole body or refuse, and the head if it is for the same classes.

    Tells whether running statistics were left over, as when BatchNorm weights meet GroupNorm.
    """
    own, given = module.state_dict(), dict(pretrained.weights)
    head_names = [name for name in own if name.startswith(f"{head}.")]
    if settings.name in WITH_SIDE_HEADS:
        given = {name: t for name, t in given.items() if not name.lower().startswith("aux")}
    if settings.name.startswith("densenet"):  # its release has `norm.1` for today's `norm1`
        given = {re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", name): t for name, t in given.items()}
    head_fits = pretrained.classes in (None, classes) and all(
        name in given and given[name].squeeze().shape == own[name].squeeze().shape
        for name in head_names
    )
    for name in head_names:
        given[name] = given[name].reshape(own[name].shape) if head_fits else own[name]
    # Files from before torch 0.4.1, torchvision's among them, lack this counter.
    given = {name: own[name] for name in own if name.endswith("num_batches_tracked")} | given
    unused = [name for name in given if name not in own]
    misfits = [
        *(f"it has no {name}" for name in own if name not in given),
        *(
            f"{name} is not in the model"
            for name in unused
            if not name.endswith(RUNNING_STATISTICS)
        ),
        *(
            f"{name} has shape {tuple(given[name].shape)} for {tuple(own[name].shape)}"
            for name in own
            if name in given and given[name].shape != own[name].shape
        ),
    ]
    if misfits:
        raise UsageError(
            f"model.pretrained={settings.pretrained} does not fit model={settings.name}: "
            f"{misfits[0]} ({len(misfits)} such misfits)."
        )
    own.update({name: given[name] for name in own})  # in place, to keep the layers' versions
    module.load_state_dict(own)
    return bool(unused)


def normalization(
    settings: ModelSettings,
    architecture: Architecture,
    pretrained: Pretrained | None,
    channels: int,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The user's choice, or else what the weights were trained with, or else [−1, 1]."""
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    if pretrained and pretrained.mean and pretrained.std:
        mean, std = pretrained.mean, pretrained.std
    elif pretrained and architecture.imagenet_weights:
        mean, std = IMAGENET_MEAN, IMAGENET_STD

    def per_channel(key: str, values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (1, channels):
            raise UsageError(f"{key} has {len(values)} values for {channels} channels.")
        return values * (channels // len(values))

    return (
        per_channel("model.mean", tuple(settings.mean or mean)),
        per_channel("model.std", tuple(settings.std or std)),
    )


def _from_torchvision(model: str, name: str | None) -> Pretrained:
    if name is None:
        raise UsageError(
            f"model.pretrained=imagenet: torchvision has no weights for {model}. "
            "Use one of its networks, or name a weights file."
        )
    from torchvision.models import get_weight

    release = get_weight(name)
    try:
        weights = release.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:  # urllib, http and torch each have their own
        raise UsageError(
            f"model.pretrained=imagenet could not be downloaded ({error}).\n"
            f"Put {release.url} in {Path(torch.hub.get_dir(), 'checkpoints')}."
        ) from error
    if model in WITH_SIDE_HEADS:  # ported from TensorFlow, where they were trained on [−1, 1]
        return Pretrained(dict(weights), (0.5,), (0.5,))
    preset = release.transforms()
    return Pretrained(dict(weights), tuple(preset.mean), tuple(preset.std))


def _from_hub(repository: str) -> Pretrained:
    try:
        weights_file = _hub_file(repository, "model.safetensors", "pytorch_model.bin")
    except Exception as error:  # the hub's client raises those of several libraries
        raise UsageError(
            f"model.pretrained=hf:{repository} could not be downloaded "
            f"({str(error).splitlines()[0]}).\n"
            "Check the name, or fetch its model.safetensors and set model.pretrained to that file."
        ) from error
    from huggingface_hub.errors import EntryNotFoundError

    found = _from_file(weights_file)
    try:
        config = json.loads(_hub_file(repository, "config.json").read_bytes())
    except EntryNotFoundError:
        return found
    stated = config.get("pretrained_cfg", config)  # timm's place for it
    return _with_facts(found.weights, stated) if "mean" in stated else found


def _hub_file(repository: str, *names: str) -> Path:
    """The first of `names` that exists. The cache comes first, so workers never ask the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    for name in names:
        if isinstance(held := try_to_load_from_cache(repository, name), str):
            return Path(held)
    for name in names[:-1]:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, name))
    return Path(hf_hub_download(repository, names[-1]))


def _from_file(path: Path) -> Pretrained:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        tensors, facts = load_tensors(path)
        return _with_facts(split_file_tensors(tensors)[0], facts)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(
            f"model.pretrained={path} is neither a safetensors file nor a state dict of plain "
            "tensors. Save it with torch.save(model.state_dict(), ...)."
        ) from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise UsageError(f"model.pretrained={path} does not hold a state dict.")
    return _with_facts(content, {})


def _with_facts(weights: Tensors, facts: dict[str, Any]) -> Pretrained:
    # DataParallel and torch.compile each add a prefix to the names.
    plain = {
        str(name).removeprefix("module.").removeprefix("_orig_mod."): tensor
        for name, tensor in weights.items()
    }
    stated = {key: tuple(facts[key]) for key in ("mean", "std", "classes") if key in facts}
    return Pretrained(plain, **stated)
