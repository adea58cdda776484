"""Defines what a site is asked about its training rows. Each answer is only ever summed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le, Lt, MultipleOf
from numpy.typing import NDArray
from pydantic import Field

from fedweave.core.settings.inputs import MIN_SUBJECTS
from fedweave.core.settings.values import Positive, Section
from fedweave.datasets.encoding import numbers, votes
from fedweave.datasets.tables.table import Column, Kind

Sums = dict[str, NDArray[np.float64]]
Shapes = dict[str, tuple[int, ...]]
Bin = Annotated[int, Ge(0), Lt(numbers.BINS)]

CHUNK, SIDE_BY_SIDE = 2**18, 256  # values and columns at a time
HALF = 2**32  # a moment travels in two halves, whose sums float64 holds exactly
MOST_CELLS = 2**20


class Schema(Section):
    """Says what there is to encode. Its series are the numeric columns, channels and targets."""

    kinds: dict[str, Kind] = Field(default_factory=dict)  # of a table's columns
    channels: int = 0
    targets: int = 0  # of a regression

    def __bool__(self) -> bool:
        return bool(self.kinds or self.channels or self.targets)

    @property
    def numeric(self) -> list[str]:
        return [name for name in sorted(self.kinds) if self.kinds[name] in ("number", "date")]

    @property
    def categorical(self) -> list[str]:
        return sorted(self.kinds.keys() - set(self.numeric))

    @property
    def series(self) -> int:
        return len(self.numeric) + self.channels + self.targets

    def suits(self, own: "Schema") -> bool:
        """Tell whether it asks for a site's `own` data as what it is. A site may lack columns."""
        misread = set(self.numeric) & set(own.categorical) | set(self.categorical) & set(
            own.numeric
        )
        return (
            not misread and self.channels in (0, own.channels) and self.targets in (0, own.targets)
        )


@dataclass(frozen=True)
class Sample:
    """Holds a site's training rows, and no others."""

    schema: Schema
    units: NDArray[np.int64]  # numbers each row's subject from 0; a row without one is its own
    columns: Mapping[str, Column]  # all that the schema names
    signals: NDArray[Any] | None = None  # rows × channels × length
    targets: NDArray[Any] | None = None  # rows × targets
    min_subjects: int = MIN_SUBJECTS  # that a category needs here to be named

    @cached_property
    def votes(self) -> votes.Votes:
        return {
            (position, category): count
            for position, name in enumerate(self.schema.categorical)
            for category, count in votes.common_categories(
                self.columns[name], self.units, self.min_subjects
            ).items()
        }

    def chunks(self) -> Iterator[tuple[slice, NDArray[np.float64], NDArray[np.float64]]]:
        """Yield some series, values × those series, and weights that add up to 1 for a subject."""
        weights, start = 1 / np.bincount(self.units)[self.units], 0
        for block in map(np.atleast_3d, self._blocks()):
            _, series, length = block.shape
            where, rows = slice(start, start := start + series), CHUNK // (series * length) + 1
            for at in range(0, len(block), rows):
                values = block[at : at + rows].transpose(0, 2, 1).reshape(-1, series)
                shares = (weights[at : at + rows] / length).repeat(length)
                yield where, values.astype(np.float64), shares

    def _blocks(self) -> Iterator[NDArray[Any]]:
        names = self.schema.numeric
        for at in range(0, len(names), SIDE_BY_SIDE):
            yield np.column_stack([self.columns[n].values for n in names[at : at + SIDE_BY_SIDE]])
        yield from (each for each in (self.signals, self.targets) if each is not None)


class Survey(Section):
    """Asks for the sizes of the numbers, the missing values, and the number of votes."""

    ask: Literal["survey"] = "survey"

    def shapes(self, schema: Schema) -> Shapes:
        return {
            "magnitudes": (schema.series, numbers.BINS + 1),
            "missing": (len(schema.categorical),),
            "lengths": (votes.LENGTHS,),
        }

    def contribute(self, sample: Sample) -> Sums:
        sums = _zeros(self.shapes(sample.schema))
        for where, values, _ in sample.chunks():
            sums["magnitudes"][where] += numbers.histogram(values)
        sums["missing"] += [sample.columns[n].is_missing.sum() for n in sample.schema.categorical]
        sums["lengths"] += votes.count_lengths(sample.votes)
        return sums


class Details(Section):
    """Asks for the moments of the values within each series' window, and for the votes."""

    ask: Literal["details"] = "details"
    windows: list[tuple[Bin, Bin] | None]
    cells: Annotated[int, Ge(1), Le(MOST_CELLS)]
    name_bytes: Annotated[int, Ge(0), Le(votes.LENGTH_STEP * votes.LENGTHS), MultipleOf(2)]

    def shapes(self, schema: Schema) -> Shapes:
        table = votes.table_shape(self.cells, self.name_bytes)
        return {"moments": (2, schema.series, numbers.MOMENTS), "votes": table}

    def contribute(self, sample: Sample) -> Sums:
        sums = _zeros(self.shapes(sample.schema))
        for where, values, _ in sample.chunks():
            sums["moments"][:, where] += divmod(numbers.moments(values, self.windows[where]), HALF)
        sums["votes"] += votes.table_of(sample.votes, self.cells, self.name_bytes)
        return sums


class Magnitudes(Section):
    """Asks for the sizes of some series' values, less an origin. It is the one private question.

    A unit of privacy adds at most 1 to each series' histogram, whatever its values.
    """

    ask: Literal["magnitudes"] = "magnitudes"
    origins: dict[int, float]  # by series
    noise: Positive  # in units of the sensitivity
    unit: Literal["client", "record"]

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise that each count needs."""
        return self.noise * math.sqrt(len(self.origins))

    def shapes(self, schema: Schema) -> Shapes:
        return {"magnitudes": (len(self.origins), numbers.BINS)}

    def contribute(self, sample: Sample) -> Sums:
        """Return the counts, still without their noise."""
        series, asked = sample.schema.series, sorted(self.origins)
        origins, counts = np.zeros(series), np.zeros((series, numbers.BINS + 1))
        origins[asked] = [self.origins[each] for each in asked]
        for where, values, weights in sample.chunks():
            counts[where] += numbers.histogram(values - origins[where], weights)
        counts = counts[asked, : numbers.BINS]
        if self.unit == "client":
            counts /= counts.sum(axis=1, keepdims=True).clip(min=1)
        return {"magnitudes": counts}


Question = Survey | Details | Magnitudes


def _zeros(shapes: Shapes) -> Sums:
    return {name: np.zeros(shape) for name, shape in shapes.items()}
