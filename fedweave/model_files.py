"""Finds the file of a run's model: the global one or a client's, of the last round or the best."""

import logging
from pathlib import Path

from fedweave.datasets.description import MOST_NAMES
from fedweave.datasets.names import name_key, some_of
from fedweave.errors import UsageError
from fedweave.run_folder import RunFolder
from fedweave.settings.values import suggest

log = logging.getLogger(__name__)


def model_file(path: Path, client: int | str | None, which: str) -> Path:
    if which not in ("last", "best"):
        raise UsageError(f"round={which!r} should be 'last' or 'best'.")
    folder = run_at(path)
    if folder.path.is_file():
        if client is not None or which != "last":
            raise UsageError(f"{path} is one model already. Leave the client and the round out.")
        return folder.path
    last = _last_model(folder, client_number(folder, client) if isinstance(client, str) else client)
    if which == "best" and not best_of(last).exists():
        raise UsageError(
            f"{folder.path} has no such model of a round that validation selected. "
            "That takes a run with validation data. Use --round last."
        )
    return best_of(last) if which == "best" else last


def best_of(last: Path) -> Path:
    return RunFolder(last.parent.parent).best_models / last.name


def run_at(path: Path) -> RunFolder:
    """Its models/ folder stands for a run too."""
    folder = RunFolder(path)
    is_models = folder.path.name == "models" and not (folder.path / "models").exists()
    return RunFolder(folder.path.parent) if is_models and not folder.path.is_file() else folder


def personal_clients(folder: RunFolder) -> list[int]:
    files = folder.global_model.parent.glob("client-*.safetensors")
    return sorted(int(n) for file in files if (n := file.stem.partition("-")[2]).isdecimal())


def client_names(folder: RunFolder) -> list[str]:
    """Empty on a device, and for a run of fedweave 0.1."""
    return list(folder.read_summary().get("client_names", ())) if folder.summary.exists() else []


def client_number(folder: RunFolder, name: str) -> int:
    """By the name as it is spelled, or else as a data set would match it."""
    names = client_names(folder)
    found = [client for client, each in enumerate(names) if each == name]
    found = found or [c for c, each in enumerate(names) if name_key(each) == name_key(name)]
    if len(found) > 1:
        raise UsageError(f"Clients {found} are all called {name!r}. Give a number.")
    if not found:
        known = f" It has {some_of(names, MOST_NAMES)}." if names else " Give a number."
        raise UsageError(f"{folder.path} has no client {name!r}.{suggest(name, names)}{known}")
    return found[0]


def client_as_typed(path: Path, word: str | None) -> int | str | None:
    """On the command line, digits are a client's number if the run has such a client."""
    if word is None or not (word.isascii() and word.removeprefix("-").isdecimal()):
        return word
    number, names = int(word[:100]), client_names(run_at(path))
    if word not in names or names.index(word) == number:
        return number
    if not 0 <= number < len(names):
        return word
    log.warning(
        "--client %s is taken as a number, and is the site %r. The site %r is client %d.",
        *(word, names[number], word, names.index(word)),
    )
    return number


def _last_model(folder: RunFolder, client: int | None) -> Path:
    clients = personal_clients(folder)
    # A strategy without personal models gives every client the global one.
    if folder.global_model.exists() and (client is None or not clients):
        return folder.global_model
    if not clients:
        raise UsageError(
            f"{folder.path} is neither a model file nor a folder with models/ in it. "
            "A run saves its models when it finishes."
        )
    if client in clients or (client is None and len(clients) == 1):
        return folder.client_model(clients[0] if client is None else client)
    raise UsageError(
        f"{folder.path} has no {'global model' if client is None else f'client {client}'}. "
        f"Choose a personal model with --client, from {clients[0]} to {clients[-1]}."
    )
