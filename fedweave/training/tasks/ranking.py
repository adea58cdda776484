"""Works out the AUROC: exactly for one client, and from histograms for all of them together.

A histogram counts each label's negative and positive examples in bins of the logit. A pair of
them in one bin counts as a tie, so the AUROC is off by at most half the share of such pairs.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedweave.core.metrics import AUROC_MARGIN
from fedweave.training.tasks.base import Scores, Sums, mean_of_known, ratio

# Bins are even up to about this logit and then grow with it, so sure answers stay apart.
EVEN_LOGIT, LARGEST_LOGIT = 2.0, 500.0
# Under masks every bin travels, so many labels get fewer.
MOST_BINS, FEWEST_BINS, BINS_OF_ALL_LABELS = 8192, 1024, 2**17

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False)
class Histogram:
    """Holds those of `size` cells that are not empty, which at a small client are few."""

    size: int
    cells: Integers  # rising
    counts: Integers

    @classmethod
    def of_dense(cls, counts: NDArray[Any]) -> Self:
        cells = np.flatnonzero(counts)
        return cls(len(counts), cells, counts[cells].astype(np.int64))

    def dense(self) -> NDArray[np.float64]:
        self.add_to(counts := np.zeros(self.size))
        return counts

    def add_to(self, dense: Floats) -> None:
        dense[self.cells] += self.counts


@dataclass(frozen=True)
class Ranking:
    """Scores how well logits put each label's positive examples above its negative ones."""

    labels: int

    @property
    def bins(self) -> int:
        return min(max(FEWEST_BINS, BINS_OF_ALL_LABELS // self.labels // 2 * 2), MOST_BINS)

    def schema(self, is_detailed: bool) -> Sums:
        none = np.empty(0, np.int64)
        details = {"histogram": Histogram(self.labels * 2 * self.bins, none, none)}
        return {"ranked": 0, "auroc": 0.0} | (details if is_detailed else {})

    def sums(self, logits: Floats, is_positive: NDArray[np.bool_], is_detailed: bool) -> Sums:
        """Give a client's own AUROC, times the examples that it is of. Both are count × labels."""
        logits = np.where(np.isnan(logits), 0, logits)
        own = mean_of_known(exact_auroc(logits, is_positive).tolist())
        ranked = 0 if math.isnan(own) else len(logits)
        sums: Sums = {"ranked": ranked, "auroc": own * ranked if ranked else 0.0}
        return sums | ({"histogram": self._count(logits, is_positive)} if is_detailed else {})

    def metrics(self, sums: Sums) -> Scores:
        """Pool the AUROC. Without a histogram, the mean of the clients' own takes its place."""
        within = ratio(sums["auroc"], sums["ranked"])
        if "histogram" not in sums:
            return {"auroc": within, "within_auroc": within}
        negative, positive = self.by_bin(sums["histogram"])
        tied = (positive * negative).sum(axis=1) / 2
        ordered = (positive * negative.cumsum(axis=1)).sum(axis=1) - tied
        pairs = positive.sum(axis=1) * negative.sum(axis=1)
        each, margins = (
            list(map(ratio, part.tolist(), pairs.tolist())) for part in (ordered, tied)
        )
        return {
            "auroc": mean_of_known(each),
            "within_auroc": within,
            AUROC_MARGIN: mean_of_known(margins),
            "label_auroc": each,
        }

    def fault_in(self, sums: Sums) -> str | None:
        examples = sums["examples"]
        if sums["ranked"] not in (0, examples) or not 0 <= sums["auroc"] <= sums["ranked"]:
            return "AUROC"
        if histogram := sums.get("histogram"):
            of_labels = np.bincount(
                histogram.cells // (2 * self.bins), histogram.counts, self.labels
            )
            return "histogram" if (of_labels != examples).any() else None
        return None

    def by_bin(self, histogram: Histogram) -> Floats:
        """Return the counts as 2 × labels × bins. The upper half of the bins has logits above 0."""
        return histogram.dense().reshape(self.labels, 2, self.bins).swapaxes(0, 1)

    def _count(self, logits: Floats, is_positive: NDArray[np.bool_]) -> Histogram:
        half = self.bins // 2
        place = np.arcsinh(logits / EVEN_LOGIT) * (half / math.asinh(LARGEST_LOGIT / EVEN_LOGIT))
        bins = np.ceil(place).clip(1 - half, half).astype(np.int32) + (half - 1)
        rows = np.arange(0, 2 * self.labels, 2, dtype=np.int32) + is_positive
        cells, counts = np.unique(rows * self.bins + bins, return_counts=True)
        return Histogram(self.labels * 2 * self.bins, cells, counts)


def exact_auroc(scores: Floats, is_positive: NDArray[np.bool_]) -> Floats:
    """Return each column's AUROC by Mann and Whitney's ranks, or NaN if it has only one value."""
    count, labels = scores.shape
    order, rows = scores.T.argsort(axis=1), np.arange(labels)[:, None]
    rising, hits = scores.T[rows, order], is_positive.T[rows, order]
    starts = np.ones(rising.shape, np.bool_)  # of each run of equal scores
    starts[:, 1:] = rising[:, 1:] != rising[:, :-1]
    first = np.flatnonzero(starts)
    lengths = np.diff(first, append=starts.size)
    ranks = np.repeat(first % max(1, count) + (lengths - 1) / 2, lengths).reshape(rising.shape)
    positives = hits.sum(axis=1)
    ordered = (ranks * hits).sum(axis=1) - positives * (positives - 1) / 2
    pairs = positives * (count - positives)
    np.divide(ordered, pairs, out=(each := np.full(labels, np.nan)), where=pairs > 0)
    return each
