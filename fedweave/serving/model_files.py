"""Finds the file of a run's model: the global one or a client's, of the last round or the best."""

from pathlib import Path

from fedweave.core.settings.values import suggest
from fedweave.datasets.description import MOST_NAMES
from fedweave.datasets.names import name_key, some_of
from fedweave.errors import UsageError
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import ServedRound, served_round


def model_file(path: Path, client: int | str | None, wanted: str | None = None) -> Path:
    """Find the global model or that of `client`, in the `wanted` round or else the served one."""
    folder = run_at(path)
    if folder.path.is_file():
        if client is not None or wanted not in (None, "last"):
            raise UsageError(f"{path} is one model already. Leave the client and the round out.")
        return folder.path
    served = served_round(folder, wanted)
    return model_of(served, client_number(folder, client) if isinstance(client, str) else client)


def model_of(served: ServedRound, client: int | None) -> Path:
    """Find the global model of a round, or that of `client`."""
    folder, clients = served.run, clients_with_models(served)
    # A strategy without personal models gives every client the global one.
    has_global = served.global_model.exists() or folder.global_model.exists()
    if has_global and (client is None or not clients):
        file = served.global_model
    elif not clients:
        check_not_pruned(folder)
        raise UsageError(
            f"{folder.path} is neither a model file nor a folder with models/ in it. "
            "A run saves its models when it finishes."
        )
    elif client in clients or (client is None and len(clients) == 1):
        file = served.client_model(clients[0] if client is None else client)
    else:
        raise UsageError(
            f"{folder.path} has no {'global model' if client is None else f'client {client}'}. "
            f"Choose a personal model with --client, from {clients[0]} to {clients[-1]}."
        )
    if not file.exists():
        raise UsageError(
            f"{folder.path} has lost {file.name} of the round that validation selected. "
            "Use --round last."
        )
    return file


def clients_with_models(served: ServedRound) -> list[int]:
    """List the clients with a personal model. One that has lost this round's is among them."""
    return sorted({*served.personal_clients(), *served.run.personal_clients()})


def run_at(path: Path) -> RunFolder:
    """Return the run at `path`, which may also be its models/ folder."""
    folder = RunFolder(path)
    is_models = folder.path.name == "models" and not (folder.path / "models").exists()
    return RunFolder(folder.path.parent) if is_models and not folder.path.is_file() else folder


def client_names(folder: RunFolder) -> list[str]:
    """Return the clients' names. A device's folder and a newcomer's have none."""
    return list(folder.read_summary().get("client_names", ())) if folder.summary.exists() else []


def client_number(folder: RunFolder, name: str) -> int:
    """Find a client by its name as it is spelled, or else as a data set would match it."""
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
    """Interpret `--client`. Digits that could be two clients need `name:` or `number:` before."""
    names = client_names(run_at(path))
    if word is None or (word in names and not _is_number(word)):
        return word
    kind, _, rest = word.partition(":")
    if kind == "name" and rest:
        return rest
    if kind == "number" and _is_number(rest):
        return int(rest[:100])
    if not _is_number(word):
        return word
    number = int(word[:100])
    if word not in names or names.index(word) == number:
        return number
    if not 0 <= number < len(names):
        return word
    raise UsageError(
        f"--client {word} could be the site {word!r}, or client number {number}, which is the "
        f"site {names[number]!r}. Give --client name:{word} or --client number:{number}."
    )


def _is_number(word: str) -> bool:
    return word.isascii() and word.removeprefix("-").isdecimal()
