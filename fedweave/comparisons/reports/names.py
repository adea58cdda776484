"""Strategies and settings as papers write them."""

import re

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
    },
    "partition": {"dirichlet": "Dirichlet", "iid": "IID", "pathological": "Pathological"},
}
PHRASES = {"partition.alpha": "α = {}", "clients": "{} clients", "rounds": "{} rounds"}


def strategy_name(row: str) -> str:
    """Name a row as papers do: `fedapa@slow` is "FedAPA (slow)". Other names stay."""
    name, *variant = re.split("[@ ]", row, maxsplit=1)
    if name not in STRATEGIES:
        return row
    words = re.sub(r",(?=[a-z])", ", ", "".join(variant)).replace("epsilon=", "ε = ")
    return f"{STRATEGIES[name]} ({words})" if words else STRATEGIES[name]


def setting_name(key: str, value: str) -> str:
    if key in VALUES:
        return VALUES[key].get(value, value)
    return PHRASES[key].format(value) if key in PHRASES else f"{key} = {value}"
