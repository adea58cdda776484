"""Builds a user's class from its import path, and checks the arguments that settings give it."""

import pkgutil
from collections.abc import Container, Mapping
from dataclasses import MISSING, fields
from inspect import isabstract
from typing import Any, TypeVar, get_type_hints

from pydantic import ValidationError, create_model

from fedweave.core.settings.values import Section, explain
from fedweave.errors import UsageError

Plugin = TypeVar("Plugin")


def import_plugin(key: str, path: str, base: type[Plugin]) -> type[Plugin]:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{key}={path} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{key}={path} is not a subclass of {base.__name__}.")
    if isabstract(found):
        missing = " and ".join(sorted(vars(found)["__abstractmethods__"]))
        raise UsageError(f"{key}={path} does not define {missing}.")
    return found


def schema_of(plugin: Any, leaving_out: Container[str]) -> type[Section]:
    """Return a dataclass's fields as settings, without those that `leaving_out` names."""
    hints = get_type_hints(plugin, include_extras=True)
    declared: dict[str, Any] = {
        field.name: (hints[field.name], ... if field.default is MISSING else field.default)
        for field in fields(plugin)
        if field.name not in leaving_out
    }
    return create_model(plugin.__name__, __base__=Section, **declared)


def build_plugin(plugin: type[Plugin], key: str, args: Mapping[str, Any], **given: Any) -> Plugin:
    """Build a dataclass from what the run gives it, and from the user's `args` under `key`."""
    try:
        return plugin(**given, **dict(schema_of(plugin, given)(**args)))
    except ValidationError as error:
        raise UsageError(explain(error, section=key)) from error
