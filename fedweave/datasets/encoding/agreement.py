"""Works out an encoding from the sums of the sites' answers, and from nothing else."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from fedweave.datasets.encoding import numbers, votes
from fedweave.datasets.encoding.encoding import Encoding, Feature, Scale
from fedweave.datasets.encoding.questions import (
    HALF,
    MOST_CELLS,
    Details,
    Magnitudes,
    Question,
    Schema,
    Sums,
    Survey,
)
from fedweave.errors import RunError, UsageError

MOST_QUESTIONS = 8
FIRST_CELLS, SPARE_CELLS, GROWTH = 256, 32, 4  # most votes repeat, so a table starts small

# Under noise, values that lie close together are asked for again, around their centre.
CLOSER_LOOKS, CLOSER_NOISE = 4, 3.0  # so each costs a ninth of the first question
WORTH_A_LOOK = 20  # values for each deviation of the noise, since they will spread over bins

# Why something cannot be encoded, and the remedy.
WHY_EXACT = (
    f"a scale needs {numbers.FEWEST_VALUES} training values, and a category needs "
    "dataset.min_subjects subjects at one site. Add rows, or lower that key"
)
WHY_NOISED = (
    "the noise hides the size of the values. Allow a larger ε, or add data: rows under "
    "privacy.unit=record, and clients under privacy.unit=client"
)


def agree(schema: Schema, ask: Callable[[Question], Sums]) -> Encoding:
    """Agree on exact scales and on the common categories. `ask` returns the sum of all answers."""
    survey = ask(Survey())
    windows = [numbers.window_of(counts) for counts in survey["magnitudes"]]
    name_bytes = votes.LENGTH_STEP * len(np.trim_zeros(survey["lengths"], "b"))
    cells = min(int(survey["lengths"].sum()), FIRST_CELLS) + SPARE_CELLS
    for _ in range(MOST_QUESTIONS - 1):
        details = ask(Details(windows=windows, cells=cells, name_bytes=name_bytes))
        if (found := votes.read_table(details["votes"].astype(np.int64))) is not None:
            break
        cells = min(cells * GROWTH, MOST_CELLS)
    else:
        raise RunError("The sites' categories cannot be read from their sum, so one sent nonsense.")
    high, low = details["moments"].astype(np.int64).astype(object)
    sums = (high * HALF + low).tolist()
    scales = [w and numbers.exact_scale(own, w) for own, w in zip(sums, windows, strict=True)]
    counts: dict[int, dict[bytes, int]] = defaultdict(dict)
    for (position, name), count in found.items():
        counts[position][name] = count
    categories = {
        name: tuple(sorted(each.decode(errors="replace") for each in votes.commonest(counts[at])))
        for at, name in enumerate(schema.categorical)
    }
    missing = dict(zip(schema.numeric, survey["magnitudes"][:, -1], strict=False))
    missing |= dict(zip(schema.categorical, survey["missing"], strict=True))
    of_column = dict(zip(schema.numeric, scales, strict=False))
    features = [
        Feature(
            name=name,
            kind=schema.kinds[name],
            scale=of_column.get(name),
            categories=categories.get(name, ()),
            flags_missing=bool(missing[name]),
        )
        for name in sorted(schema.kinds)
    ]
    return _assemble(schema, features, scales, WHY_EXACT)


def agree_privately(
    schema: Schema,
    ask: Callable[[Magnitudes], tuple[Sums, float]],
    noise: float,
    unit: Literal["client", "record"],
) -> Encoding:
    """Agree on rough scales from noised histograms. No category is named, so each is hashed.

    `ask` returns the sum of all answers, and the deviation of all the noise in it.
    """
    scales: list[Scale | None] = [None] * schema.series
    origins = dict.fromkeys(range(schema.series), 0.0)
    for look in range(CLOSER_LOOKS + 1):
        if not origins:
            break
        question = Magnitudes(origins=origins, noise=noise * CLOSER_NOISE ** bool(look), unit=unit)
        (sums, deviation), origins = ask(question), {}
        next_deviation = deviation * (1 if look else CLOSER_NOISE)
        for series, counts in zip(sorted(question.origins), sums["magnitudes"], strict=True):
            if found := numbers.noisy_scale(counts, deviation, question.origins[series]):
                scales[series], unresolved = found
                if unresolved > WORTH_A_LOOK * next_deviation:
                    origins[series] = found[0].centre
    of_column = dict(zip(schema.numeric, scales, strict=False))
    features = [
        Feature(
            name=name,
            kind=schema.kinds[name],
            scale=of_column.get(name),
            is_hashed=name not in of_column,
            flags_missing=True,
        )
        for name in sorted(schema.kinds)
    ]
    if of_column and not any(of_column.values()):
        raise UsageError(f"No numeric column can be scaled: {WHY_NOISED}.")
    return _assemble(schema, features, scales, WHY_NOISED)


def _assemble(
    schema: Schema, features: Sequence[Feature], scales: Sequence[Scale | None], why: str
) -> Encoding:
    """Put the encoding together, unless a network could not learn from it."""
    rest = scales[len(schema.numeric) :]
    parts: Mapping[str, Sequence[Scale | None]] = {
        "channel": rest[: schema.channels],
        "target": rest[schema.channels :],
    }
    for noun, own in parts.items():
        if None in own:
            raise UsageError(f"The {noun} at position {own.index(None)} cannot be scaled: {why}.")
    channels, targets = (tuple(filter(None, own)) for own in parts.values())
    encoding = Encoding(features=tuple(features), channels=channels, targets=targets)
    if features and len(encoding.unused) == len(features):
        raise UsageError(f"No column can be used: {why}.")
    return encoding
