"""Carries what a strategy logs, and averages what its client half logs over the clients.

A client's figure travels beside the training loss, as `train-NAME`, and is recorded as
`train_NAME`. So it cannot pass for a score. It is in no sum, so a masked reply has none.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Message, MetricRecord

from fedweave.core.figures import MOST_FIGURES, is_figure_name
from fedweave.errors import RunError
from fedweave.federation.protocol import BadReplyError, read_finite

PREFIX = "train-"

Figures = Mapping[str, float]


def server_figures(figures: Mapping[str, Any]) -> MetricRecord:
    """Take what a server half's `figures` returns, with tensors and arrays as plain numbers."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return int(value) if isinstance(value, bool) else value

    record = MetricRecord()
    for name, value in figures.items():
        try:
            record[name] = plain(value)
        except TypeError as error:
            raise RunError(
                f"The strategy's figures() returns {name!r} as a {type(value).__name__}. "
                "A figure is a number, or a flat list of numbers of one type, under a name."
            ) from error
    return record


def as_metrics(figures: Figures) -> dict[str, float]:
    """Name them as a reply does. One that is not finite is left out, and costs no update."""
    return {PREFIX + name: value for name, value in figures.items() if math.isfinite(value)}


def read_figures(reply: Message) -> dict[str, float]:
    keys = (key for key in reply.content["metrics"] if key.startswith(PREFIX))
    names = [name for key in keys if (name := key.removeprefix(PREFIX)) != "loss"]
    if len(names) > MOST_FIGURES or not all(map(is_figure_name, names)):
        raise BadReplyError("it logs figures that no client half can")
    return {name: read_finite(reply, PREFIX + name) for name in names}


def mean_figures(told: Iterable[tuple[int, Figures]]) -> dict[str, float]:
    """Average each figure over the clients that logged it, weighted by their examples."""
    pairs = defaultdict(list)
    for examples, figures in told:
        for name, value in figures.items():
            pairs[name].append((examples, value))

    def mean(name: str) -> float:
        total = sum(examples for examples, _ in pairs[name])
        # Each term is a share of its value, so the sum cannot overflow, whatever a client sends.
        return 2 * math.fsum(examples / total / 2 * value for examples, value in pairs[name])

    means = {f"train_{name}": mean(name) for name in sorted(pairs)}
    return {key: value for key, value in means.items() if math.isfinite(value)}
