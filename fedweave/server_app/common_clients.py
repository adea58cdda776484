"""Compares the validation accuracy of two rounds that did not score the same clients.

It reads only the rounds' records, so it asks no client for more than it has told.
"""

from typing import Literal

from fedweave.federation.exchanges.scores import SCORED_IMAGES
from fedweave.store.participants import WITHDRAWN
from fedweave.store.run_folder import RoundRecord

Result = Literal["better", "equal", "worse", "open"]


def have_same_clients(one: RoundRecord, other: RoundRecord) -> bool:
    if SCORED_IMAGES not in one and SCORED_IMAGES not in other:
        return True
    first, second = (_scored(each).union(each.get(WITHDRAWN, ())) for each in (one, other))
    return first == second


def compare_on_common(later: RoundRecord, best: RoundRecord) -> tuple[Result, int]:
    """Judge the later round on the clients that both scored, and count those."""
    common, sizes = _scored(later) & _scored(best), later.get(SCORED_IMAGES) or best[SCORED_IMAGES]
    if not common:
        return "open", 0
    ours, theirs = (_range(each, {c: sizes[c] for c in common}) for each in (later, best))
    result: Result = "equal" if len({*ours, *theirs}) == 1 else "open"
    if ours[0] > theirs[1]:
        result = "better"
    elif ours[1] < theirs[0]:
        result = "worse"
    return result, len(common)


def _scored(record: RoundRecord) -> set[int]:
    """Return the clients whose validation images are in the round's accuracy."""
    if SCORED_IMAGES in record:
        return {client for client, size in enumerate(record[SCORED_IMAGES]) if size}
    accuracies = record.get("client_validation_accuracy", ())
    return {client for client, accuracy in enumerate(accuracies) if accuracy is not None}


def _range(record: RoundRecord, sizes: dict[int, int]) -> tuple[float, float]:
    """Return the least and the most that a round's accuracy can be on these clients.

    Where only the total is known, the other clients' images may be all right or all wrong.
    """
    told = record["client_validation_accuracy"]
    if all(told[client] is not None for client in sizes):
        exact = round(sum(told[c] * size for c, size in sizes.items()) / sum(sizes.values()), 12)
        return exact, exact
    if WITHDRAWN in record:  # so it is no longer known how many images the total is of
        return 0, 1
    images = record[SCORED_IMAGES]
    total, common = sum(images), sum(images[client] for client in sizes)
    right = round(record["validation_accuracy"] * total)
    least, most = max(0, right - (total - common)), min(right, common)
    return round(least / common, 12), round(most / common, 12)
