"""Digests the user's own files that a run's settings name: code, weights and a partition."""

import ast
import hashlib
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

IMPORT_PATH_KEYS = (
    "model.name",
    "strategy.server",
    "strategy.client",
    "transfer",
    "faults.kind",
    "selector.name",
)
WEIGHTS_FILE = "the file model.pretrained"
PARTITION_FILE = "the file partition.path"
FLEET_FILE = "the file fleet"
SUBJECTS = "the list of subjects"
MODEL_CODE, STRATEGY_CODE = "the code of model", "the code of strategy"


def first_change(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Name the first input that has another digest than before, among those that both know."""
    return next((name for name in before if now.get(name, before[name]) != before[name]), None)


def weights_digest(values: Mapping[str, Any]) -> dict[str, str]:
    """Digest the whole of a pretrained file, since its head may decide a result too."""
    return _file_digest(WEIGHTS_FILE, values.get("model.pretrained"))


def fleet_digest(fleet: str | None) -> dict[str, str]:
    """Digest the file that `fleet` names. Unlike a preset's name, its path is absolute."""
    return _file_digest(FLEET_FILE, fleet) if fleet and Path(fleet).is_absolute() else {}


def choice_digests(values: Mapping[str, Any]) -> dict[str, str]:
    """Give a user's network, strategy and partition file one digest each, to group runs by."""
    digests = _file_digest(PARTITION_FILE, values.get("partition.path"))
    for name, section in ((MODEL_CODE, "model."), (STRATEGY_CODE, "strategy.")):
        if modules := code_digests({key: values[key] for key in values if key.startswith(section)}):
            digests[name] = hashlib.sha256(repr(sorted(modules.items())).encode()).hexdigest()
    return digests


def _file_digest(name: str, path: str | None) -> dict[str, str]:
    if not (file := Path(path or "")).is_file():
        return {}
    with file.open("rb") as content:
        return {name: hashlib.file_digest(content, "sha256").hexdigest()}


def code_digests(values: Mapping[str, Any]) -> dict[str, str]:
    """Digest the modules of a user's own classes, and those of the user's that they import.

    Nothing is imported. Comments and layout do not count, and neither do other libraries.
    """
    paths = [values.get(key) for key in IMPORT_PATH_KEYS]
    paths += [each["name"] for each in values.get("client_models") or ()]
    modules = {str(path).rpartition(".")[0] for path in paths}
    packages = {module.partition(".")[0] for module in modules}
    waiting, seen, digests = list(modules), set(), {}
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        if name in seen or package in ("", "fedweave"):
            continue
        seen.add(name)
        spec = _find_module(name)
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            continue
        if package in packages or not _is_installed(Path(spec.origin)):
            digest, imported = _read_module(Path(spec.origin).read_bytes(), spec.parent)
            digests[f"the module {name}"] = digest
            waiting += [name.rpartition(".")[0], *imported]
    return digests


def _find_module(name: str) -> ModuleSpec | None:
    """Find a module without importing its packages, which would run their code."""
    parent, _, last = name.rpartition(".")
    if not parent:
        with suppress(ValueError):  # a script or a notebook has no spec
            return find_spec(name)
        return None
    if not ((package := _find_module(parent)) and package.submodule_search_locations):
        return None
    # By its last name, since the spec of a nested namespace package needs its parent imported.
    if not (found := PathFinder.find_spec(last, list(package.submodule_search_locations))):
        return None
    spec = ModuleSpec(name, None, origin=found.origin)
    if found.submodule_search_locations is not None:
        spec.submodule_search_locations = list(found.submodule_search_locations)
    return spec


def _is_installed(file: Path) -> bool:
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_library or file.is_relative_to(sysconfig.get_path("stdlib"))


@lru_cache(maxsize=1024)
def _read_module(source: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return a module's digest, and the names of all that it may import."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return hashlib.sha256(source).hexdigest(), ()
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), tuple(_imports(tree, package))


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leads nowhere
                yield (module := resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{module}.{each.name}" for each in node.names)
