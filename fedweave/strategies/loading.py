"""Builds the two halves from the `strategy.*` keys, and refuses settings that do not suit them."""

import importlib
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError

from fedweave.core.plugins import schema_of
from fedweave.core.settings.run import Settings, StrategySettings
from fedweave.core.settings.values import Section, explain, suggest
from fedweave.errors import UsageError
from fedweave.federation.codecs.base import import_codec
from fedweave.models.network import Layout
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import ServerHalf

Half = TypeVar("Half", ServerHalf, ClientHalf)

SET_BY_THE_RUN = {field.name for field in fields(ServerHalf)}


def build_server_half(settings: Settings, layout: Layout) -> ServerHalf:
    half = _import_half(settings.strategy.server, ServerHalf, "server")  # type: ignore[type-abstract]
    return half(
        layout=layout,
        clients=settings.clients,
        seed=settings.seed,
        participation=settings.participation,
        quorum=settings.quorum,
        transfer=settings.transfer,
        privacy=settings.privacy,
        **_arguments(half, settings.strategy),
    )


def build_client_half(strategy: StrategySettings) -> ClientHalf:
    half = _import_half(strategy.client, ClientHalf, "client")  # type: ignore[type-abstract]
    return half(**_arguments(half, strategy))


def check_halves_match(strategy: StrategySettings, server: ServerHalf, client: ClientHalf) -> None:
    if type(client).build_predictor is not ClientHalf.build_predictor and not server.personal:
        raise UsageError(
            f"{strategy.client} builds its own predictor, which only the clients can save. "
            f"Set `personal = True` in {strategy.server}."
        )
    known = {field.name for half in (server, client) for field in fields(half)} - SET_BY_THE_RUN
    for key in sorted((strategy.model_extra or {}).keys() - known - {"title"}):
        raise UsageError(
            f"strategy.{key} is not a setting of {strategy.name}.{suggest(key, known)}"
        )


def check_training_suits(settings: Settings, server: ServerHalf, client: ClientHalf) -> None:
    subject, tune = f"strategy={settings.strategy.name}", settings.model.tune
    if settings.has_own_codec:
        import_codec(settings.transfer)
    if client.needs_sgd and settings.train.optimizer != "sgd":
        raise UsageError(f"{subject} needs train.optimizer=sgd: {client.needs_sgd}.")
    if client.needs_frozen_body and tune != "head":
        raise UsageError(f"{subject} never trains the body, so it needs model.tune=head.")
    if client.needs_classes and settings.task not in (None, "classes"):
        raise UsageError(
            f"{subject} needs classes, and this run has task={settings.task}. Use one that serves "
            "every task, such as fedprior or fedavg, whose client half has `needs_classes = False`."
        )
    if server.layout.body:
        return
    if reason := client.needs_trained_body or _why_head_is_not_enough(server):
        raise UsageError(
            f"{subject} cannot have model.tune=head: {reason}. Use model.tune=lora or all."
            if tune == "head"
            else f"{subject} cannot have model={settings.model.name}, which is only a head: "
            f"{reason}. Use a network with a body, such as model=mlp."
        )


def _why_head_is_not_enough(server: ServerHalf) -> str | None:
    layout, body = server.layout, ("body.weight",)
    unfrozen = replace(layout, body=body, names=body + layout.names, parameters=body + layout.names)
    if not server.shared() and replace(server, layout=unfrozen).shared():
        return "it shares only the body, so every client would train alone"
    return None


def _import_half(path: str, base: type[Half], side: str) -> type[Half]:
    module, _, name = path.rpartition(".")
    try:
        half = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"strategy.{side}={path} cannot be imported: {error}.") from error
    if not (isinstance(half, type) and issubclass(half, base)):
        raise UsageError(f"strategy.{side}={path} is not a subclass of {base.__name__}.")
    return half


@cache
def hyperparameters(half: type[ServerHalf | ClientHalf]) -> type[Section]:
    """Return the schema of the `strategy.*` keys that `half` declares."""
    return schema_of(half, SET_BY_THE_RUN)


def _arguments(half: type[Half], strategy: StrategySettings) -> dict[str, Any]:
    schema = hyperparameters(half)
    given = (strategy.model_extra or {}).items()
    try:
        return dict(schema(**{key: value for key, value in given if key in schema.model_fields}))
    except ValidationError as error:
        raise UsageError(explain(error, section="strategy")) from error
