"""Compares the validation scores of two rounds that did not score the same clients.

It reads only the rounds' records, so it asks no client for more than it has told.
"""

import math
from collections.abc import Sequence
from typing import Literal

from fedweave.core.metrics import METRICS, clients_that_told
from fedweave.federation.exchanges.scores import SCORED_IMAGES
from fedweave.store.participants import WITHDRAWN
from fedweave.store.run_folder import RoundRecord

Result = Literal["better", "equal", "worse", "open"]
Range = tuple[float, float]  # the least and the most, times the metric's sign

# The most that one example can score, in the metrics that are a mean over the examples.
MOST = {"accuracy": 1, "loss": math.inf}


def have_same_clients(one: RoundRecord, other: RoundRecord) -> bool:
    if SCORED_IMAGES not in one and SCORED_IMAGES not in other:
        return True
    first, second = (_scored(each).union(each.get(WITHDRAWN, ())) for each in (one, other))
    return first == second


def compare_on_common(
    later: RoundRecord, best: RoundRecord, names: Sequence[str]
) -> tuple[Result, int]:
    """Judge the later round on the clients that both scored, and count those.

    Each round counts as the worst of these metrics, or by its loss if none can be compared.
    """
    common, known = _scored(later) & _scored(best), later.get(SCORED_IMAGES) or best[SCORED_IMAGES]
    if not common:
        return "open", 0
    sizes = {client: known[client] for client in sorted(common)}
    pairs = [pair for name in names if (pair := _ranges((later, best), name, sizes))]
    ours, theirs = (
        [min(ends) for ends in zip(*ranges, strict=True)]
        for ranges in zip(*pairs or [_ranges((later, best), "loss", sizes)], strict=True)
    )
    result: Result = "equal" if len({*ours, *theirs}) == 1 else "open"
    if ours[0] > theirs[1]:
        result = "better"
    elif ours[1] < theirs[0]:
        result = "worse"
    return result, len(common)


def _scored(record: RoundRecord) -> set[int]:
    """Return the clients whose validation examples are in the round's scores."""
    if SCORED_IMAGES in record:
        return {client for client, size in enumerate(record[SCORED_IMAGES]) if size}
    return set(clients_that_told(record, "validation_"))


def _ranges(records: Sequence[RoundRecord], name: str, sizes: dict[int, int]) -> list[Range]:
    """Return each round's range on these clients. An AUROC is of those that told it in all."""
    if name not in MOST:
        told = [each[f"client_validation_{name}"] for each in records]
        sizes = {c: size for c, size in sizes.items() if all(each[c] is not None for each in told)}
    sign = METRICS[name].sign
    ends = ([round(sign * end, 12) for end in _bounds(r, name, sizes)] for r in records if sizes)
    return [(min(each), max(each)) for each in ends]


def _bounds(record: RoundRecord, name: str, sizes: dict[int, int]) -> tuple[float, float]:
    """Return the least and the most that a round's metric can be on these clients.

    Where only the total is known, the other clients' examples may have scored anything.
    """
    told, pooled = record[f"client_validation_{name}"], record[f"validation_{name}"]
    if all(told[client] is not None for client in sizes):
        exact = sum(told[client] * size for client, size in sizes.items()) / sum(sizes.values())
        return exact, exact
    # After a withdrawal, it is no longer known how many examples the total is of.
    if WITHDRAWN in record or SCORED_IMAGES not in record or pooled is None:
        return 0, MOST[name]
    examples = record[SCORED_IMAGES]
    everyone, common = sum(examples), sum(examples[client] for client in sizes)
    total = round(pooled * everyone, 6)
    of_others = (everyone - common) * MOST[name] if everyone > common else 0
    return max(0, total - of_others) / common, min(total / common, MOST[name])
