"""Finds, reads and builds the backbones of timm."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fedweave.core.settings.values import suggest
from fedweave.errors import UsageError
from fedweave.models.architectures import Dimensions
from fedweave.models.libraries.base import (
    Backbone,
    Built,
    of_the_body,
)
from fedweave.models.preprocessing import Processor


def repository(name: str, source: str) -> str:
    if "/" in source:
        return source.removeprefix("hf-hub:").removeprefix("hf_hub:")
    import timm

    if source not in (known := timm.list_pretrained()):
        with suppress(RuntimeError):  # a tag that it does not know
            if (default := timm.get_pretrained_cfg(source)) and default.hf_hub_id:
                return str(default.hf_hub_id)
        raise UsageError(f"model={name}: timm has no such weights.{suggest(source, known)}")
    return str(getattr(timm.get_pretrained_cfg(source), "hf_hub_id", None) or f"timm/{source}")


def read(folder: Path) -> tuple[dict[str, Any], Processor]:
    from timm.data import create_transform, resolve_data_config
    from timm.models._hub import load_model_config_from_path

    stated, architecture, arguments = load_model_config_from_path(folder)
    built_from = {
        "architecture": architecture,
        "arguments": arguments,
        "has_fixed_size": bool(stated.get("fixed_input_size")),
    }
    inputs = resolve_data_config(pretrained_cfg=stated)
    if (channels := inputs["input_size"][0]) != 3:
        raise ValueError(f"it takes images of {channels} channels, and not of 3")
    return built_from, create_transform(**inputs)


def build(backbone: Backbone, weights: Path | None, dims: Dimensions) -> Built:
    import timm

    config: dict[str, Any] = backbone.config
    arguments = config["arguments"] | {"num_classes": 0}
    if config["has_fixed_size"]:  # timm resamples the position embeddings as it loads them
        arguments["img_size"] = dims.height
    # Unlike `create_model`, an entry point takes no source of other weights.
    create = timm.models.model_entrypoint(config["architecture"])
    found = {"file": str(weights), "source": "local-dir", "custom_load": False} if weights else {}
    with _noting_misfits() as (missing, unused):
        module = create(pretrained=bool(weights), pretrained_cfg_overlay=found, **arguments)
    return module, missing, of_the_body(unused, module)


@contextmanager
def _noting_misfits() -> Iterator[tuple[list[str], list[str]]]:
    """Collect what `load_state_dict` finds missing and unused, while networks are built here.

    timm drops a classifier by loading leniently, and only logs what else does not fit.
    """
    missing: list[str] = []
    unused: list[str] = []
    hooks: dict[nn.Module, RemovableHandle] = {}

    def note(_: nn.Module, misfits: Any) -> None:
        missing[:], unused[:] = misfits  # the whole network's hook is the last to run

    def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if parent not in hooks:
            hooks[parent] = parent.register_load_state_dict_post_hook(note)

    try:
        with nn.modules.module.register_module_module_registration_hook(watch):
            yield missing, unused
    finally:
        for hook in hooks.values():
            hook.remove()
