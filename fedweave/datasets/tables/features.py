"""Chooses a table's features: not what only identifies a row, and not the target once more."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fedweave.datasets.names import bare, some_of, words_of
from fedweave.datasets.notes import doubt, how_to_ignore, note
from fedweave.datasets.tables.cells import Floats
from fedweave.datasets.tables.kinds import RawColumn
from fedweave.datasets.tables.notation import how_to_declare
from fedweave.datasets.tables.table import Column, Targets

IDENTIFIER = re.compile(
    r"unnamed0\d?|indexlevel\d|level0|row(names?|num|number|no|index)|u?uid|guid|ssn|mrn|e?mail"
    r"|(first|last|full|sur|given|family|file|user)name|(tele)?phone(number)?|address|url|path"
    r"|k?fold|(p|pt|user|cust(omer)?|student|record|sample|visit|encounter|order|.*stay)id"
)
ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
# These identify a row only if its value is its own.
MAY_IDENTIFY = {
    "name",
    "index",
    "idx",
    "row",
    "no",
    "nr",
    "nbr",
    "number",
    "key",
    "record",
    "sample",
}
FEW_CODES = 50  # so many values of a `..._id` name kinds of things, and not the things
ENOUGH_ROWS = 20  # to judge a column by its values
UNLIKELY_PAIRS = 8  # where chance would give so many equal pairs, having none is by design
LONG_NUMBER = 1e8
PROSE_WORDS = 6
LISTED = 40


def choose_features(
    candidates: Iterable[RawColumn], targets: Targets, sites: Column | None
) -> dict[str, Column]:
    """Read the columns that are features, and say how each column was taken."""
    features, taken = {}, defaultdict(list)
    for raw in candidates:
        if found := _read(raw, sites):
            features[raw.name] = found
            if found.is_categorical:
                raw.check_spellings()
            missing = np.count_nonzero(found.is_missing)
            taken[f"Taken for {raw.describe(found.kind)}"].append(
                raw.name + (f" ({missing} missing)" if missing else "")
            )
            if not raw.declared and _repeats(found, targets):
                doubt(
                    f"The column {raw.name!r} is the target under another name, so a model would "
                    f"only copy it. Add {how_to_ignore(raw.name, raw.settings)}, or keep it with "
                    f"{how_to_declare(raw.name, found.kind, raw.settings)}."
                )
        elif raw.is_empty:
            taken["Left out as empty"].append(raw.name)
        else:
            taken["Left out as identifiers or free text (unless in dataset.types)"].append(raw.name)
    for how, names in taken.items():
        note(f"{how}: {some_of(names, LISTED)}.")
    return features


def sounds_like_identifier(name: str) -> bool:
    return bool(IDENTIFIER.fullmatch(bare(name))) or _last_word(name) in ID_WORDS | MAY_IDENTIFY


def _last_word(name: str) -> str:
    words = words_of(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "id" if words[:1] == ["id"] else "".join(words[-1:])


def _read(raw: RawColumn, sites: Column | None) -> Column | None:
    if raw.declared:
        return raw.read(raw.declared)
    if raw.is_empty or IDENTIFIER.fullmatch(bare(raw.name)):
        return None
    if _last_word(raw.name) in ID_WORDS:
        column = raw.categories()
        is_code = len(column.names) <= min(FEW_CODES, np.count_nonzero(~column.is_missing) / 4)
        return column if is_code and bare(raw.name) not in ID_WORDS else None
    is_suspect = _last_word(raw.name) in MAY_IDENTIFY
    if raw.kind in ("category", "code"):
        return None if _are_own_texts(raw.categories(), is_suspect) else raw.read(raw.kind)
    column = raw.read(raw.kind)
    is_counter = raw.kind == "number" and _are_own_numbers(column.values, sites, raw.name)
    return None if is_counter else column


def _are_own_texts(column: Column, is_suspect: bool) -> bool:
    given, distinct = int((~column.is_missing).sum()), len(column.names)
    is_prose = sum(name.count(" ") + 1 for name in column.names) >= PROSE_WORDS * distinct
    return 2 * distinct > given and (distinct >= ENOUGH_ROWS or is_suspect or is_prose)


def _are_own_numbers(values: Floats, sites: Column | None, name: str) -> bool:
    """Tell whether whole numbers were handed out, one to each row of a site, and not measured."""
    if np.isnan(values).any() or (values % 1).any() or len(values) < 2:
        return False
    places = sites.values if sites else np.zeros(len(values), np.int64)
    order = np.lexsort((values, places))
    is_inner = np.diff(places[order]) == 0
    if not (gaps := np.diff(values[order])[is_inner]).all() or not len(gaps):
        return False
    is_named = bare(name) in MAY_IDENTIFY or _last_word(name) in ("no", "nr", "nbr")
    if is_named or len(values) < ENOUGH_ROWS:
        return is_named
    pairs = (np.bincount(places + 1).astype(float) ** 2).sum() / 2
    is_dense = pairs / (np.ptp(values) + 1) > UNLIKELY_PAIRS or (gaps == 1).all()
    has_one_length = values.min() >= LONG_NUMBER and np.ptp(np.log10(values) // 1) == 0
    return bool(is_dense or has_one_length)


def _repeats(column: Column, targets: Targets) -> bool:
    """Tell whether a column and a target can each be worked out from the other."""
    is_given = ~column.is_missing
    values = column.values[is_given]
    if len(values) < max(ENOUGH_ROWS, len(is_given) / 2) or not np.ptp(values):
        return False
    for target in targets.values[is_given].reshape(len(values), -1).T:
        if targets.task == "regression":
            if np.ptp(target) and abs(np.corrcoef(values, target)[0, 1]) > 1 - 1e-6:
                return True
            continue
        classes = target.astype(np.int64)
        counts = np.bincount(classes)
        usual = np.zeros(len(counts))
        usual[classes] = values
        is_one_to_one = len(np.unique(usual[counts > 0])) == np.count_nonzero(counts)
        # With only a few rows outside the largest class, this may be chance.
        if len(values) - counts.max() >= 5 and is_one_to_one and (usual[classes] == values).all():
            return True
    return False
