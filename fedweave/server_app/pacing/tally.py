"""Says whose updates a paced run has used, since pacing favours the fast."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedweave.core.settings.run import Settings
from fedweave.datasets.names import some_of
from fedweave.store.run_folder import RoundRecord

MOST_NAMED = 5


def tally_pacing(settings: Settings, records: Iterable[RoundRecord]) -> dict[str, Any]:
    """Return the summary's lists by client, of which a synchronous run has none."""
    if not settings.pacing.key:
        return {}
    used, left_out, stale = ([0] * settings.clients for _ in range(3))
    for record in records:
        for client in record["arrived"]:
            used[client] += 1
        for client in record.get("left_out", ()):
            left_out[client] += 1
        for client, rounds in zip(record["arrived"], record.get("staleness", ()), strict=False):
            stale[client] += rounds
    if not settings.pacing.is_buffered:
        return {"client_updates": used, "client_left_out": left_out}
    means = [total / count if count else None for total, count in zip(stale, used, strict=True)]
    return {"client_updates": used, "client_staleness": means}


def describe_pacing(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the closing lines on who was stale or left out."""
    if not (used := summary.get("client_updates")):
        return
    names, images = summary["client_names"], summary["client_images"]["train"]
    total, trainers = sum(used), [client for client, count in enumerate(images) if count]
    if stale := summary.get("client_staleness"):
        mean = sum(count * (each or 0) for count, each in zip(used, stale, strict=True)) / total
        worst = _worst(names, stale, ".1f")
        yield f"Updates were {mean:.1f} rounds stale on average{worst}."
    else:
        left_out = summary["client_left_out"]
        worst = _worst(names, left_out, "d")
        yield f"{sum(left_out)} of {total + sum(left_out)} updates came too late to count{worst}."
    counts = sorted(used[client] for client in trainers)
    if tenth := math.ceil(len(counts) / 10):
        who = f"{tenth} most used clients" if tenth > 1 else "most used client"
        most, least = sum(counts[-tenth:]) / total, sum(counts[:tenth]) / total
        yield f"The {who} gave {most:.0%} of the updates, and the least used {least:.0%}."
    if unheard := [names[client] for client in trainers if not used[client]]:
        yield f"The model has no update from {_clients(unheard)}."


def _worst(names: list[str], values: list[Any], style: str) -> str:
    order = sorted((at for at, each in enumerate(values) if each), key=lambda at: -values[at])
    named = [f"{names[at]} ({values[at]:{style}})" for at in order[:MOST_NAMED]]
    return f", most of all those of {_clients(named)}" if named else ""


def _clients(names: list[str]) -> str:
    return f"client{'s' * (len(names) > 1)} {some_of(names, MOST_NAMED)}"
