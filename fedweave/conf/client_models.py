"""Turns each entry of `client_models` into a whole group of `model.*` keys."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError

Compose = Callable[[list[tuple[str, object]]], Settings]
"""Composes the run without `client_models`, and with these further keys."""

SHAPE = "client_models should list networks, as in [cnn4,{name:resnet18,norm:group}]."


def with_client_models(entries: object, compose: Compose, given_keys: set[str]) -> Settings:
    """Compose the run once for each network, and return it with the first as its `model`."""
    if not (isinstance(entries, list) and entries):
        raise UsageError(SHAPE)
    if "model" in given_keys:
        raise UsageError("model has no effect with client_models. Leave one out.")
    runs = [compose(list(_keys_of(entry))) for entry in entries]
    for run in runs:
        _check(run)
    # The clients share a recipe, which has to keep each of the networks from diverging.
    norm = min(filter(None, (run.train.max_grad_norm for run in runs)), default=None)
    recipe = runs[0].train.model_copy(update={"max_grad_norm": norm})
    return runs[0].model_copy(
        update={"client_models": [run.model for run in runs], "train": recipe}
    )


def _keys_of(entry: Any) -> Iterator[tuple[str, object]]:
    keys = {"name": entry} if isinstance(entry, str) else entry
    if not (isinstance(keys, dict) and isinstance(keys.get("name"), str)):
        raise UsageError(SHAPE)
    yield "model", keys["name"]
    yield from ((f"model.{key}", value) for key, value in keys.items() if key != "name")


def _check(run: Settings) -> None:
    model = run.model
    obstacles: Sequence[tuple[object, str]] = (
        (run.dataset.is_on_devices, "real devices"),
        (run.init, "init"),
        (model.pretrained or model.is_backbone, "pretrained weights"),
        (model.tune != "all", f"model.tune={model.tune}"),
        (run.eval.sign_stability, "eval.sign_stability"),
    )
    for applies, what in obstacles:
        if applies:
            raise UsageError(
                f"client_models is for simulated networks that train from the seed, and cannot "
                f"go with {what}."
            )
