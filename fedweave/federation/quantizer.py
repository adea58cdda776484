"""Turns what a client adds to a sum into integers, whose sum depends on no order.

A value is weighted, scaled by a power of two and rounded to a *word*. A value that needs more
range or precision takes further words, each for what the one before rounded away. The scales leave
room for the whole cohort, so no sum of words wraps in a ring of 48 bits, and float64 adds them
exactly.

A trainable weight takes one word, which resolves the mean to 2⁻³⁵. A ring of 40 bits would resolve
2⁻²⁷, and round away what each of 1,000 clients adds to an update of 10⁻⁶.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from fedweave.core.settings.values import Section
from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError, Values

RING_BITS = 48
CHUNK = 2**15  # values at a time, which then stay in the processor's cache
SMALL = 2**16  # values; neighbours up to this size are joined, which saves calls into numpy
HEADER = 2  # values before the tensors: the weight, and the weighted loss

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

Weighting = Literal["examples", "none", "counts"]
"""What a part is multiplied by: the client's examples, nothing, or row by row its "counts"."""


class Format(NamedTuple):
    words: int
    limit: float  # of a value, or of a sum for each example behind it


NARROW, WIDE, UNBOUNDED = Format(1, 2.0**10), Format(2, 2.0**40), Format(5, 2.0**128)


class OutOfRangeError(BadReplyError):
    """A contribution holds a value that the sum has no room for."""


@dataclass(frozen=True)
class Contribution:
    """Holds what one client adds to a sum, before it is weighted."""

    tensors: Values
    weight: float  # its number of examples
    loss: float = 0.0  # their mean


class _Array(NamedTuple):
    part: str
    name: str
    values: NDArray[Any]  # flat
    format: Format
    is_signed: bool


class _Term(NamedTuple):
    """Holds a tensor that has been checked, or several end to end."""

    values: NDArray[Any]
    factor: float
    largest: float  # in magnitude, before the factor
    format: Format


class Quantizer(Section):
    """Fixes the scales of one sum. The server and every client of that sum use the same."""

    clients: int  # at most
    weight: float  # of them all, at most, where each counts at least 1
    narrow: tuple[str, ...] = ()  # the tensors that take one word, each as "part/name"
    weighting: dict[str, Weighting] = Field(default_factory=dict)  # by part; or else "examples"
    largest_loss: float | None = None
    is_unbounded: bool = False  # the others hold every finite float32, at five words each

    def encode(self, contribution: Contribution) -> Integers:
        """Return the contribution's words, or raise `OutOfRangeError`."""
        integers = np.zeros(self.size(contribution.tensors), np.int64)
        for where, words in self.words(contribution):
            integers[where] = words
        return integers

    def size(self, schema: Values) -> int:
        """Count the words of a contribution with tensors of these shapes."""
        return HEADER * UNBOUNDED.words + sum(
            math.prod(schema[part][name].shape) * form.words
            for part, name, form in self.formats(schema)
        )

    def formats(self, schema: Values) -> Iterator[tuple[str, str, Format]]:
        """Yield each tensor's part, name and format, in the order of their words."""
        narrow, usual = set(self.narrow), UNBOUNDED if self.is_unbounded else WIDE
        for part in sorted(schema):
            for name in sorted(schema[part]):
                yield part, name, NARROW if f"{part}/{name}" in narrow else usual

    def scales(self, form: Format) -> list[float]:
        """Return the power of two by which each word exceeds the value that it stands for."""
        # One bit is the sign, and one is room for the clients' rounding.
        first = 2.0 ** (RING_BITS - 2 - math.frexp(self.weight)[1]) / form.limit
        gain = self._gain
        return [first * gain**word for word in range(form.words)]

    def words(self, contribution: Contribution) -> Iterator[tuple[slice, Floats]]:
        """Yield the words in chunks, each with its place. Those left out are 0.

        All is checked before the first chunk. A chunk is overwritten by the next.
        """
        terms, start = self._checked_terms(contribution), HEADER * UNBOUNDED.words
        yield slice(start), self._header(contribution)
        buffers = np.empty((2, CHUNK))
        for values, factor, largest, form in terms:
            scales = self.scales(form)
            needed = [word for word, scale in enumerate(scales) if largest * factor * scale >= 0.5]
            for at in range(0, len(values) if needed else 0, CHUNK):
                chunk = values[at : at + CHUNK]
                rest, rounded = buffers[:, : len(chunk)]
                rest[:] = chunk
                rest *= factor * scales[needed[0]]
                for word in needed[:-1]:
                    rest -= np.rint(rest, out=rounded)
                    rest *= self._gain
                    yield _place(start + word * len(values) + at, chunk), rounded
                yield _place(start + needed[-1] * len(values) + at, chunk), np.rint(rest, out=rest)
            start += form.words * len(values)

    @property
    def _gain(self) -> float:
        """Return the factor between words, at which all clients' remainders just fit the ring."""
        return 2.0 ** (RING_BITS - self.clients.bit_length())

    def _header(self, contribution: Contribution) -> Floats:
        """Return the words of the weight and the weighted loss, which are too few for numpy."""
        weight = contribution.weight * self.scales(UNBOUNDED)[0]
        loss, gain, words = contribution.loss * weight, self._gain, list[int]()
        for _ in range(UNBOUNDED.words):
            words += round(weight), round(loss)
            weight, loss = (weight - words[-2]) * gain, (loss - words[-1]) * gain
        return np.array(words, np.float64)

    def _checked_terms(self, contribution: Contribution) -> list[_Term]:
        weight, loss = contribution.weight, contribution.loss
        if not 0 <= weight <= self.weight:
            raise OutOfRangeError(f"it counts {weight} examples, more than all said they had")
        if not abs(loss) <= (self.largest_loss or UNBOUNDED.limit):
            raise OutOfRangeError(f"its train-loss is {loss:.3g}{protocol.DIVERGED}")
        terms = []
        for (part, form, is_signed, _), run in groupby(self._arrays(contribution), _what_joins):
            is_by_examples = self.weighting.get(part, "examples") == "examples"
            factor, room = (weight, 1) if is_by_examples else (1, max(1, weight))
            values, largest = _joined(list(run), form.limit * room, is_signed)
            terms.append(_Term(values, factor, largest, form))
        return terms

    def _arrays(self, contribution: Contribution) -> Iterator[_Array]:
        for part, name, form in self.formats(contribution.tensors):
            tensors, is_by_counts = contribution.tensors[part], self.weighting.get(part) == "counts"
            values = _as_array(tensors[name])
            if is_by_counts and name != "counts":
                values = (values.T * _as_array(tensors["counts"]).astype(np.float64)).T
            is_unsigned = name.endswith("running_var") or (is_by_counts and name == "counts")
            yield _Array(part, name, values.ravel(), form, not is_unsigned)


def _what_joins(array: _Array) -> tuple[str, Format, bool, str | None]:
    """Return a key that neighbours share if their words are those of one long tensor."""
    may_join = array.format.words == 1 and len(array.values) <= SMALL
    return array.part, array.format, array.is_signed, None if may_join else array.name


def _joined(run: list[_Array], limit: float, is_signed: bool) -> tuple[NDArray[Any], float]:
    """Return the arrays' values and their largest magnitude, unless some must be refused."""
    values = run[0].values if len(run) == 1 else np.concatenate([each.values for each in run])
    try:
        return values, largest_of(run[0].name, values, limit, is_signed)
    except OutOfRangeError:
        for each in run:  # to name the one
            largest_of(each.name, each.values, limit, is_signed)
        raise


def _as_array(values: Tensor | NDArray[Any]) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _place(start: int, chunk: NDArray[Any]) -> slice:
    return slice(start, start + len(chunk))


def largest_of(name: str, values: NDArray[Any], limit: float, is_signed: bool) -> float:
    """Return the largest magnitude among the values, unless they must be refused."""
    least, most = float(values.min(initial=0)), float(values.max(initial=0))
    if not (math.isfinite(least) and math.isfinite(most)):
        raise OutOfRangeError(f"{name} holds NaN or infinity{protocol.DIVERGED}")
    if least < 0 and not is_signed:
        raise OutOfRangeError(f"{name} is negative")
    if (largest := max(-least, most)) > limit:
        finding = f"{name} has reached {largest:.3g}, and a sum has room for {limit:.4g}"
        raise OutOfRangeError(finding + protocol.DIVERGED)
    return largest
