"""Notices labels such as `Effusion|Nodule`, which name several classes at once."""

import re
from collections import Counter
from collections.abc import Iterable

from fedweave.datasets.names import folded

LIST_MARKS = ("|", ";")
# These also occur within one name, as in `maillot, tank suit` or `hot dog`.
OTHER_MARKS = (",", "+", "&", "/", " and ", " ")
BRACKETS = " []{}()'\""
LIST = re.compile(r"\[.*\]|\{.*\}")


def find_separator(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return the mark with which some labels list several classes, and one such label."""
    distinct = sorted(set(labels))
    for mark in (*LIST_MARKS, *OTHER_MARKS):
        if found := _combinations(distinct, mark):
            return mark, found[0]
    return None


def is_plain_list(label: str, mark: str) -> bool:
    """Tell whether a label with this mark can hardly be the name of one class."""
    return mark in LIST_MARKS or bool(LIST.fullmatch(label))


def parts_of(label: str, mark: str) -> list[str]:
    inner = label[1:-1] if LIST.fullmatch(label) else label
    return [name for part in inner.split(mark) if (name := part.strip(" '\""))]


def _combinations(labels: list[str], mark: str) -> list[str]:
    """Return the labels whose parts are classes: they stand alone too, or recur in other lists."""
    parts = {
        label: {folded(part.strip(BRACKETS)) for part in label.split(mark)} - {""}
        for label in labels
    }
    alone = {part for each in parts.values() if len(each) == 1 for part in each}
    uses = Counter(part for each in parts.values() for part in each)
    found = [
        label
        for label, each in parts.items()
        if len(each) > 1
        and (each <= alone or (is_plain_list(label, mark) and any(uses[p] > 1 for p in each)))
    ]
    # One `pine apple` beside `pine` and `apple` is chance.
    return found if mark != " " or len(found) > 1 else []
