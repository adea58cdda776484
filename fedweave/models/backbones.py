"""Pretrained backbones from timm and from transformers, under a linear head of ours.

Only their libraries' own code runs. A config may come from the hub or from a server, so whatever
in it could name other code, or a file to open, is left out.
"""

import inspect
import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, JsonValue
from torch import Tensor, nn

from fedweave.errors import UsageError, require_extra, system_fault
from fedweave.models.architectures import Task
from fedweave.models.hub import hub_file
from fedweave.models.named import described
from fedweave.settings.inputs import ModelSettings
from fedweave.settings.values import suggest

CONFIG, PREPROCESSING = "config.json", "preprocessor_config.json"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
EXTRAS = {"timm": ("timm", "timm"), "hf": ("transformers", "hf")}  # the module, and its extra
NAMES_OTHER_CODE = ("auto_map", "quantization_config", "backbone", "backbone_config")


class Backbone(BaseModel):
    """Enough to build its network again without the hub. Saved models carry it."""

    config: dict[str, JsonValue]
    size: int  # the side of the images that it was trained on
    mean: tuple[float, ...]
    std: tuple[float, ...]


def find_backbone(name: str) -> tuple[Backbone, Path]:
    """What `model=name` is, and the folder that holds its weights."""
    library, _, source = name.partition(":")
    require_extra(*EXTRAS[library], f"model={name}")
    folder = Path(source) if Path(source).is_absolute() else _download(name, library, source)
    if not (folder / CONFIG).is_file():
        raise UsageError(f"model={name} should be a folder with {CONFIG} and {WEIGHTS[0]} in it.")
    with _refusing(name):
        config = json.loads((folder / CONFIG).read_bytes())
        if ("model_type" in config) != (library == "hf"):
            other = "hf" if library == "timm" else "timm"
            raise UsageError(f"model={name} is not for that library. Try model={other}:{source}.")
        describe = _describe_timms if library == "timm" else _describe_hfs
        return describe(config, folder), folder


def build_backbone(
    backbone: Backbone, weights: Path | None, task: Task, settings: ModelSettings
) -> nn.Module:
    """With random weights, unless it is given their folder."""
    library = settings.name.partition(":")[0]
    require_extra(*EXTRAS[library], f"model={settings.name}")
    with _refusing(settings.name), torch.random.fork_rng(devices=[]):
        body = (_build_timms if library == "timm" else _build_hfs)(backbone, weights, task)
    try:
        with torch.no_grad():
            _, features = body.eval()(torch.zeros(1, 3, task.height, task.width)).shape
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={settings.name} cannot take {task.width}×{task.height} colour images: "
            f"{described(error)}. It was trained at model.size={backbone.size}."
        ) from error
    return nn.Sequential(OrderedDict(backbone=body, head=nn.Linear(features, task.classes)))


def _download(name: str, library: str, source: str) -> Path:
    repository = _timms_repository(name, source) if library == "timm" else source
    files = [CONFIG, WEIGHTS[0], *([PREPROCESSING] if library == "hf" else [])]
    try:
        folder = hub_file(repository, CONFIG).parent
        hub_file(repository, *WEIGHTS, revision=folder.name)
        if library == "hf":
            hub_file(repository, PREPROCESSING, revision=folder.name)
    except Exception as error:  # the hub's client raises those of several libraries
        raise UsageError(
            f"model={name} could not be downloaded ({described(error)}).\n"
            f"Check the name. Or put {', '.join(files)} from https://huggingface.co/{repository} "
            f"into a folder, and use model={library}:./FOLDER."
        ) from error
    return folder


def _timms_repository(name: str, source: str) -> str:
    if "/" in source:
        return source.removeprefix("hf-hub:").removeprefix("hf_hub:")
    import timm

    if source not in (known := timm.list_pretrained()):
        with suppress(RuntimeError):  # a tag that it does not know
            if (default := timm.get_pretrained_cfg(source)) and default.hf_hub_id:
                return str(default.hf_hub_id)
        raise UsageError(f"model={name}: timm has no such weights.{suggest(source, known)}")
    return str(getattr(timm.get_pretrained_cfg(source), "hf_hub_id", None) or f"timm/{source}")


def _describe_timms(config: dict[str, Any], _: Path) -> Backbone:
    stated = config.get("pretrained_cfg", config)
    built_from = {
        "architecture": config["architecture"],
        "arguments": config.get("model_args") or {},
        "has_fixed_size": bool(stated.get("fixed_input_size")),
    }
    size = stated["input_size"][-1]
    return Backbone(config=built_from, size=size, mean=stated["mean"], std=stated["std"])


def _build_timms(backbone: Backbone, weights: Path | None, task: Task) -> nn.Module:
    import timm

    config: dict[str, Any] = backbone.config
    arguments = config["arguments"] | {"num_classes": 0}
    if config["has_fixed_size"]:  # timm resamples the position embeddings as it loads them
        arguments["img_size"] = task.height
    # Unlike `create_model`, an entry point takes no source of other weights.
    create = timm.models.model_entrypoint(config["architecture"])
    found = {"file": str(weights), "source": "local-dir", "custom_load": False} if weights else {}
    module: nn.Module = create(pretrained=bool(weights), pretrained_cfg_overlay=found, **arguments)
    return module


def _describe_hfs(config: dict[str, Any], folder: Path) -> Backbone:
    if not (folder / PREPROCESSING).is_file():
        raise ValueError(f"it has no {PREPROCESSING}, which says how to normalize its images")
    stated = json.loads((folder / PREPROCESSING).read_bytes())
    size = (stated.get("do_center_crop", True) and stated.get("crop_size")) or stated["size"]
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    normalizes = stated.get("do_normalize", True) and "image_mean" in stated
    given = (stated["image_mean"], stated["image_std"]) if normalizes else (0, 1)
    mean, std = (tuple(each) if isinstance(each, list) else (each,) for each in given)
    of_body = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    return Backbone(config=of_body, size=size, mean=mean, std=std)


def _build_hfs(backbone: Backbone, weights: Path | None, _: Task) -> nn.Module:
    import transformers

    values = _without_other_code(backbone.config) | {"num_labels": 0}  # so it ends in the features
    known = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    kind = values.pop("model_type")
    if kind == "timm_wrapper" or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no code of its own for a {kind}, and no other is run")
    config = transformers.AutoConfig.for_model(kind, **values)
    if type(config) not in known:
        raise ValueError(f"transformers has no image classifier for a {kind}")
    factory = transformers.AutoModelForImageClassification
    if not weights:
        return Features(factory.from_config(config, dtype=torch.float32, trust_remote_code=False))
    with _quiet_transformers():
        module, found = factory.from_pretrained(
            weights,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    if missing := found["missing_keys"]:
        raise ValueError(f"its weights lack {min(missing)}")
    return Features(module)


def _without_other_code(config: dict[str, Any]) -> dict[str, Any]:
    """An implementation of attention, for one, may be the name of a repository."""
    return {
        key: _without_other_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or key.endswith("_implementation") or key in NAMES_OTHER_CODE)
    }


class Features(nn.Module):
    """A classifier of transformers that has no classes, and so returns what its head would take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        resamples = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resamples else {}

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model(pixel_values=images, **self._options).logits
        return features


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Every worker would draw a bar, and report the classifier that is left out."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it is not our code
        if isinstance(error, UsageError) or system_fault(error):
            raise
        raise UsageError(f"model={name} cannot be loaded: {described(error)}.") from error
