"""Reads and builds the backbones of transformers.

A config may come from the hub or from a server, so whatever in it could name other code, or a file
to open, is left out.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.models.architectures import Dimensions
from fedweave.models.libraries.base import (
    CONFIG,
    PROCESSORS,
    Backbone,
    Built,
    of_the_body,
)
from fedweave.models.preprocessing import Processor

NAMES_OTHER_CODE = ("auto_map", "quantization_config", "backbone", "backbone_config")


def read(folder: Path) -> tuple[dict[str, Any], Processor]:
    import transformers

    config = json.loads((folder / CONFIG).read_bytes())
    _hf_config(config)
    if not any((folder / name).is_file() for name in PROCESSORS):
        raise ValueError(f"it has no {PROCESSORS[0]}, which says how to normalize its images")
    with _quiet_transformers():
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    of_body = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    return of_body, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def build(backbone: Backbone, weights: Path | None, _: Dimensions) -> Built:
    import transformers

    config, factory = _hf_config(backbone.config), transformers.AutoModelForImageClassification
    if not weights:
        module = factory.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return Features(module), [], []
    with _quiet_transformers():
        module, found = factory.from_pretrained(
            weights,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    # A checkpoint of the bare model names its tensors without the classifier's prefix.
    unused = [
        *found["unexpected_keys"],
        *(f"{module.base_model_prefix}.{name}" for name in found["unexpected_keys"]),
    ]
    return Features(module), list(found["missing_keys"]), of_the_body(unused, module)


class Features(nn.Module):
    """Returns what a classifier of transformers would give its head. It is built without one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        resamples = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resamples else {}

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model(pixel_values=images, **self._options).logits
        return features


def _hf_config(stated: dict[str, Any]) -> Any:
    import transformers

    values = _without_other_code(stated) | {"num_labels": 0}  # so that it ends in the features
    values = {key: value for key, value in values.items() if key not in ("id2label", "label2id")}
    kind = values.pop("model_type")
    if kind == "timm_wrapper" or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no code of its own for a {kind}, and no other is run")
    config = transformers.AutoConfig.for_model(kind, **values)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ValueError(f"transformers has no image classifier for a {kind}")
    return config


def _without_other_code(config: dict[str, Any]) -> dict[str, Any]:
    """Drop each key that could name code. An implementation of attention may be a repository."""
    return {
        key: _without_other_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or key.endswith("_implementation") or key in NAMES_OTHER_CODE)
    }


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Keep each worker from drawing a bar, and from reporting the classifier that is left out."""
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
