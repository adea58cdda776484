"""Networks that others wrote: any of torchvision's classifiers, or the user's own."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fedweave.core.settings.inputs import ModelSettings
from fedweave.core.settings.values import suggest
from fedweave.errors import UsageError
from fedweave.models.architectures import (
    ANY_INPUT,
    ARCHITECTURES,
    Architecture,
    Dimensions,
    squeezenet_head,
)
from fedweave.models.architectures import squeezenet as build_squeezenet

# These run without their side heads, unless `model.args.aux_logits` asks for them.
WITH_SIDE_HEADS = ("googlenet", "inception_v3")


def find_architecture(settings: ModelSettings) -> Architecture:
    name = settings.name
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if settings.is_imported:
        build = partial(_build_own, import_callable(name, f"model={name}"))
        return Architecture(build, head=None, takes=ANY_INPUT)
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise UsageError(
            f"model={name} is not known.{suggest(name, [*ARCHITECTURES, *known])} Choose from "
            f"{', '.join(ARCHITECTURES)} and torchvision's classifiers, name a backbone as "
            "timm:NAME or hf:REPO, or name your own as module.Class."
        )
    releases = models.get_model_weights(name)
    release = str(getattr(releases, "IMAGENET1K_V1", releases.DEFAULT))
    if name.startswith("squeezenet"):
        build = partial(build_squeezenet, version=name)
        return Architecture(build, "classifier.1", release, squeezenet_head)
    return Architecture(_build_torchvisions, None, release)


def _build_torchvisions(dims: Dimensions, settings: ModelSettings) -> nn.Module:
    from torchvision.models import get_model

    name = settings.name
    arguments: dict[str, Any] = {"num_classes": dims.outputs}
    if name in WITH_SIDE_HEADS:
        arguments |= {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        arguments["image_size"] = dims.height
    elif name.startswith("maxvit_"):
        arguments["input_size"] = dims.height, dims.width
    if "weights" in (settings.args or {}):
        raise UsageError("model.args.weights is not taken. Use model.pretrained=imagenet.")
    return _call(partial(get_model, name), arguments, settings)


def _build_own(
    factory: Callable[..., object], dims: Dimensions, settings: ModelSettings
) -> nn.Module:
    """Tell the factory whichever properties of the data it has a parameter for."""
    properties = {
        **dict.fromkeys(("classes", "num_classes", "n_classes"), dims.outputs),
        **dict.fromkeys(("in_channels", "in_chans"), dims.channels),
        "in_features": dims.numbers,
        "input_shape": dims.inputs.network_shape,
        "image_shape": dims.inputs.shape,
    }
    try:
        wanted = properties.keys() & inspect.signature(factory).parameters
    except ValueError:  # it is not written in Python
        wanted = set()
    return _call(factory, {key: properties[key] for key in wanted}, settings)


def _call(
    factory: Callable[..., object], arguments: dict[str, Any], settings: ModelSettings
) -> nn.Module:
    try:
        module = factory(**arguments | (settings.args or {}))
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={settings.name} cannot be built: {described(error)}. "
            "Check its arguments, given as model.args.NAME=VALUE, and for images dataset.size."
        ) from error
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"model={settings.name} gives a {type(module).__name__}, not an nn.Module."
        )
    return module


def import_callable(path: str, subject: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    try:
        factory: object = getattr(importlib.import_module(module), name)
    except Exception as error:  # importing runs the user's code
        raise UsageError(
            f"{subject} cannot be imported: {described(error)}. It should be module.Class or "
            "module.function, with the module installed or in the working folder."
        ) from error
    if not callable(factory):
        raise UsageError(f"{subject} is neither a class nor a function.")
    return factory


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}"
