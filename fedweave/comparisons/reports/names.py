"""Strategies and settings as papers write them."""

import re
from collections.abc import Iterable, Mapping

from fedweave.comparisons.reports.variants import UNSET
from fedweave.core.settings.run import StrategySettings

STRATEGIES = {
    name.lower(): name
    for name in (
        *("FedAvg", "FedProx", "SCAFFOLD", "MOON", "FedAvgM", "FedAdam", "FedYogi", "FedMedian"),
        *("FedTrimmedAvg", "Local", "Centralized", "FedPer", "FedRep", "FedBN", "Ditto", "FedAPA"),
        *("FedAMP", "FedPHP", "APPLE", "pFedLA", "pFedHN", "FedProto", "FedPAC", "FedGH", "FedALA"),
        *("DBE", "FedRoD", "GPFL", "FedCP", "FedBABU", "pFedFDA", "IFCA", "CFL", "pFedGraph"),
        *("pFedMe", "FedPrior"),
    )
} | {
    "multikrum": "Multi-Krum",
    "fedavg_ft": "FedAvg-FT",
    "fedapa_plus": "FedAPA Plus",
    "fedapa_prior": "FedAPA Prior",
    "knn_per": "kNN-Per",
    "per_fedavg": "Per-FedAvg",
    "closed_form": "Closed form",
}
VALUES = {
    "dataset": {
        "cifar10": "CIFAR-10",
        "cifar100": "CIFAR-100",
        "fashion_mnist": "Fashion-MNIST",
        "digits": "Digits",
    },
    "model": {
        "lenet5": "LeNet-5",
        "cnn4": "CNN",
        "resnet18": "ResNet18",
        "squeezenet": "SqueezeNet",
        "linear": "linear model",
        "mlp": "MLP",
        "cnn1d": "1-D CNN",
    },
    "partition": {
        "dirichlet": "Dirichlet",
        "iid": "IID",
        "pathological": "Pathological",
        "natural": "natural partition",
        "file": "given partition",
    },
    "faults.kind": {
        "control": "No attack",
        "sign_flip": "Sign flip",
        "label_flip": "Label flip",
        "backdoor": "Backdoor",
        "noise": "Noise",
        "nans": "NaNs",
    },
}
# How a heading gives a key's value, and how a plot names the key.
AXES = {
    "partition.alpha": ("α = {}", "Dirichlet α"),
    "partition.classes_per_client": ("{} classes a client", "classes of a client"),
    "clients": ("{} clients", "clients"),
    "rounds": ("{} rounds", "rounds"),
    "privacy.epsilon": ("ε = {}", "privacy budget ε"),
    "privacy.noise_multiplier": ("σ = {}", "noise multiplier σ"),
    "faults.corrupt": ("attackers = {}", "share of attackers"),
    "faults.dropout": ("dropout = {}", "share of lost replies"),
    "train.lr": ("lr = {}", "learning rate"),
    "train.epochs": ("E = {}", "local epochs E"),
    "dataset.train_limit": ("n = {}", "training examples n"),
}


def listed(names: Iterable[str]) -> str:
    """List names for a sentence, as in "A, B and C". Semicolons part those that hold a comma."""
    *others, last = names
    mark = "; " if any("," in name for name in (*others, last)) else ", "
    return f"{mark.join(others)} and {last}" if others else last


def title_of(strategy: StrategySettings) -> str:
    return str((strategy.model_extra or {}).get("title") or "")


def strategy_of(row: str) -> str:
    return re.split("[@ ]", row, maxsplit=1)[0]


def strategy_name(row: str, names: Mapping[str, str] | None = None, title: str = "") -> str:
    """Name a row as the user or the papers do: `fedapa@slow` is "FedAPA (slow)". Others stay.

    `names` are the user's for this report, and `title` is the one in the strategy's own file.
    """
    strategy = strategy_of(row)
    known = STRATEGIES | ({strategy: title} if title else {}) | dict(names or {})
    starts = (name for name in known if re.match(rf"{re.escape(name)}($|[@ ,])", row))
    if not (name := max(starts, key=len, default="")):
        return row
    words = re.sub(r",(?=[a-z])", ", ", row[len(name) + 1 :])
    words = words.replace("epsilon=", "ε = ").replace("noise_multiplier=", "σ = ")
    return f"{known[name]} ({words})" if words else known[name]


def setting_name(key: str, value: str) -> str:
    if key in VALUES:
        return VALUES[key].get(value, value)
    if key not in AXES:
        return f"{key} = {value}"
    if value == "1" and key in ("clients", "rounds"):
        return f"1 {key.removesuffix('s')}"
    return f"no {axis_name(key)}" if value in UNSET else AXES[key][0].format(value)


def settings_name(axes: Mapping[str, str]) -> str:
    return ", ".join(setting_name(*axis) for axis in axes.items())


def axis_name(key: str) -> str:
    return AXES[key][1] if key in AXES else key
