"""Adds up sums that single clients have told in the clear."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedweave.training.tasks.base import Sums
from fedweave.training.tasks.ranking import Histogram


def total_of(schema: Sums, parts: Sequence[Sums]) -> Sums:
    """Add the sums that `schema` names, in the order of `parts`."""
    return {name: _added(like, [each[name] for each in parts]) for name, like in schema.items()}


def _added(nothing: Any, values: list[Any]) -> Any:
    if isinstance(nothing, Histogram):
        counts = nothing.dense()
        for each in values:
            each.add_to(counts)
        return Histogram.of_dense(counts)
    return np.sum([nothing, *values], axis=0).tolist()
