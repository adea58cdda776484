"""Reads what is to be predicted, and decides the task from it unless `task` is given."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings, TaskName
from fedweave.datasets.names import bare, number_names, some_of
from fedweave.datasets.notes import doubt, note, warn
from fedweave.datasets.sources.several_labels import find_separator, is_plain_list, parts_of
from fedweave.datasets.tables.cells import MISSING, Floats, Mask, Sheet, number_texts, positions
from fedweave.datasets.tables.kinds import RawColumn
from fedweave.datasets.tables.limits import MOST_CATEGORIES, check_size
from fedweave.datasets.tables.numbers import BIT, NO, PLAIN, YES
from fedweave.datasets.tables.table import Targets
from fedweave.datasets.tables.typed import sheet_of
from fedweave.errors import UsageError

FEW_CLASSES = 10  # so many whole numbers are classes
MANY_VALUES = 20  # and more than these are measurements, unless they are numbered like classes
CLASS_NAME = re.compile(r".*(label|class|category|diagnosis|dx|id|code)s?")
MEASURE_NAME = re.compile(
    r"(bone|patient)?age(years|months)?|.*(score|count|price|cost|weight|days|years|amount)"
)
NO_LABEL = ("nofinding", "nofindings", "none")
TICK = "x|✓|✔"
LISTED = 12


def read_targets(
    sheets: Sequence[Sheet],
    names: Sequence[str],
    settings: DatasetSettings,
    of_images: bool = False,
) -> tuple[Targets, Mask]:
    """Return the targets in these columns, and which rows have them. The others' values are void.

    The numbers beside images are far more often classes than those in a table.
    """
    columns = [RawColumn([sheet[name] for sheet in sheets], settings) for name in names]
    if empty := [each.name for each in columns if each.is_empty]:
        raise UsageError(f"The target {empty[0]!r} of {sheets[0].name} has no values.")
    task = decide_task(columns, of_images)
    if task == "regression":
        found = _measurements(columns)
    elif len(columns) > 1:
        found = _ticked(columns) if task == "labels" else _one_hot(_ticked(columns))
    elif task == "labels":
        found = _ticked(columns) if _are_ticks(columns[0]) else _listed(columns[0])
    else:
        found = _classes(columns[0])
    what = f"{len(found.names)} {task}: {some_of(found.names, LISTED)}"
    note(
        f"The target is {some_of([each.name for each in columns], LISTED)}, taken for "
        f"{'numbers' if task == 'regression' else what} (task={task})."
    )
    values = found.values
    return found, values >= 0 if task == "classes" else ~np.isnan(values).any(axis=1)


def targets_of_array(
    values: NDArray[Any], settings: DatasetSettings, name: str = "y", of_images: bool = False
) -> Targets:
    """Read an array of one target, or of several side by side, none of which may be missing."""
    if values.ndim not in (1, 2) or not values.size:
        raise UsageError(f"The array {name} should have a row of targets for each example.")
    matrix = values.reshape(len(values), -1)
    names = [name] if matrix.shape[1] == 1 else [f"{name}{at}" for at in range(matrix.shape[1])]
    sheet = sheet_of(dict(zip(names, matrix.T, strict=True)), f"the array {name}")
    return complete_targets([sheet], names, settings, of_images)


def complete_targets(
    sheets: Sequence[Sheet], names: Sequence[str], settings: DatasetSettings, of_images: bool
) -> Targets:
    """Read targets, and refuse a row that lacks one."""
    targets, is_given = read_targets(sheets, names, settings, of_images)
    if not is_given.all():
        places = [(line, sheet.name) for sheet in sheets for line in sheet.lines]
        line, name = places[int(is_given.argmin())]
        raise UsageError(f"Row {line} of {name} lacks a target. Fill it in, or remove the row.")
    return targets


def decide_task(columns: Sequence[RawColumn], of_images: bool = False) -> TaskName:
    """Return the task that was asked for, or else the one that the targets call for."""
    if asked := columns[0].settings.task:
        return asked
    return _task_of_one(columns[0], of_images) if len(columns) == 1 else _task_of_several(columns)


def _task_of_one(column: RawColumn, of_images: bool) -> TaskName:
    is_numeric = all(not each.is_wrong.any() for each in column.numbers)
    # Where commas separate cells, "1,2" is sooner a list than a number.
    may_list = not is_numeric or column.stack[0].sheet.separator in ("", ",")
    if may_list and not column.settings.exact_names and (found := _separator(column)):
        mark, example = found
        if is_plain_list(example, mark):
            return "labels"
        doubt(
            f"The label {example!r} lists several classes, separated by {mark!r}. Add task=labels "
            "if an example can have several, or task=classes if each combination is a class."
            + " If it is a number, add task=regression."
            * is_numeric
        )
        return "classes"
    if all(cells.matches(r"\[.*\]")[cells.has_quantity].all() for cells in column.stack):
        return "labels" if any(cells.has_quantity.any() for cells in column.stack) else "classes"
    if column.kind == "date" and not of_images:
        raise UsageError(f"The target {column.name!r} holds dates. Make it a number of days.")
    if column.kind != "number" or (of_images and _are_class_names(column, is_numeric)):
        return "classes"
    return _task_of_numbers(column, of_images)


def _are_class_names(column: RawColumn, is_numeric: bool) -> bool:
    """Tell whether the labels of images are names, though many of them look like numbers."""
    uses: Counter[str] = Counter()
    for cells in column.stack:
        uses.update(dict(zip(cells.words, cells.counts.tolist(), strict=True)))
    has_fractions = any((each.first % 1 > 0).any() for each in column.numbers)
    are_few = len(uses) <= FEW_CLASSES and np.median(list(uses.values())) > 2
    return bool(are_few or not (is_numeric or has_fractions))


def _separator(column: RawColumn) -> tuple[str, str] | None:
    if all(cells.matches(PLAIN)[cells.has_quantity].all() for cells in column.stack):
        return None
    given = (cells.texts.filter(cells.has_quantity).to_pylist() for cells in column.stack)
    return find_separator(text for texts in given for text in texts)


def _task_of_numbers(column: RawColumn, of_images: bool) -> TaskName:
    given = column.read("number").values
    values, counts = np.unique(given[~np.isnan(given)], return_counts=True)
    name, span = bare(column.name), np.ptp(values) + 1
    are_few = len(values) <= FEW_CLASSES and np.median(counts) > 2
    if (values % 1).any():
        return "regression"
    if MEASURE_NAME.fullmatch(name) and span > FEW_CLASSES + 1:
        return "regression"
    is_named = bool(CLASS_NAME.fullmatch(name))
    if are_few or (len(values) <= FEW_CLASSES and span <= FEW_CLASSES + 1):
        return "classes"
    is_numbered = values[0] in (0, 1) and span == len(values)
    if (is_named and (is_numbered or name != "label")) or (of_images and (is_named or is_numbered)):
        return "classes"
    is_even = 3 * counts.min() >= counts.mean()
    if span > MANY_VALUES and not is_named and not (is_numbered and is_even):
        return "regression"
    raise UsageError(
        f"The target {column.name!r} has {len(values)} whole numbers from {values[0]:.0f} to "
        f"{values[-1]:.0f}. Add task=classes if they name classes, or task=regression if they "
        "measure something."
    )


def _task_of_several(columns: Sequence[RawColumn]) -> TaskName:
    if all(map(_are_ticks, columns)):
        sums = _ticked(columns).values.sum(axis=1)
        return "classes" if (sums[~np.isnan(sums)] == 1).all() else "labels"
    if others := [each.name for each in columns if each.kind != "number"]:
        raise UsageError(
            f"Several targets must all be 0 or 1, or all be numbers, and {others[0]!r} is neither. "
            "Name one column of classes, or give each label a column."
        )
    values = _measurements(columns).values
    for column, own in zip(columns, values.T, strict=True):
        if np.isin(own[~np.isnan(own)], (-1, 0, 1, 2)).all():
            raise UsageError(
                f"The target {column.name!r} looks like a label, but the targets are not all 0 or "
                "1. Make them so, or add task=regression if they all measure something."
            )
    return "regression"


def _measurements(columns: Sequence[RawColumn]) -> Targets:
    values = np.stack([each.read("number").values for each in columns], axis=1)
    return Targets("regression", tuple(each.name for each in columns), values)


def _ticks(column: RawColumn) -> list[Mask]:
    return [c.matches(f"{YES}|{NO}|{BIT}|{TICK}") | ~c.has_quantity for c in column.stack]


def _are_ticks(column: RawColumn) -> bool:
    return all(each.all() for each in _ticks(column))


def _ticked(columns: Sequence[RawColumn]) -> Targets:
    """Read a column for each label. An empty cell means no, in a file that never says no."""
    for column in columns:
        for cells, is_tick in zip(column.stack, _ticks(column), strict=True):
            if not is_tick.all():
                raise UsageError(f"{cells.where(~is_tick)}, which is neither 0 nor 1. Correct it.")
    no, files = rf"{NO}|0.*", []
    for stack in zip(*(column.stack for column in columns), strict=True):
        says_no = any(cells.matches(no).any() for cells in stack)
        has_all = all(cells.name in cells.sheet for cells in stack)
        has_all &= any(cells.has_quantity.any() for cells in stack)
        own = []
        for cells in stack:
            is_no = cells.matches(no if says_no or not has_all else "")
            own.append(np.select([is_no, cells.has_quantity], [0, 1], np.nan)[cells.codes])
        files.append(np.stack(own, axis=1))
    names = tuple(each.name for each in columns)
    return Targets("labels", names, np.concatenate(files).astype(np.float32))


def _one_hot(labels: Targets) -> Targets:
    sums = labels.values.sum(axis=1)
    if (others := np.count_nonzero(sums[~np.isnan(sums)] != 1)) > 0:
        raise UsageError(
            f"task=classes needs one 1 in each row of {some_of(labels.names)}, and {others} rows "
            "have none or several. Use task=labels."
        )
    return Targets("classes", labels.names, np.where(sums == 1, labels.values.argmax(axis=1), -1))


def _listed(column: RawColumn) -> Targets:
    """Read cells such as `Effusion|Nodule`. An empty one lists no label, unless all are empty."""
    texts = [text for cells in column.stack for text in cells.words]
    marks = (mark for mark in "|;," if any(mark in text for text in texts))
    mark = next(marks, None) or (_separator(column) or ("|",))[0]
    is_missing = [c.matches(MISSING) & ~c.matches("-?") | c.matches("").all() for c in column.stack]
    lists = [
        [] if is_void else [each for each in parts_of(text, mark) if bare(each) not in NO_LABEL]
        for text, is_void in zip(texts, np.concatenate(is_missing), strict=True)
    ]
    parts = [name for each in lists for name in each]
    names, numbers = number_names(parts, [""] * len(parts), _exactness(parts, column))
    rows = positions(column.stack)
    check_size(f"The target {column.name!r}", len(rows), len(names))
    values: Floats = np.zeros((len(texts), len(names)))
    values[np.repeat(np.arange(len(lists)), list(map(len, lists))), numbers] = 1
    values[np.concatenate(is_missing)] = np.nan
    return Targets("labels", names, values.astype(np.float32)[rows])


def _classes(column: RawColumn) -> Targets:
    is_exact = column.settings.exact_names or column.kind_of_names == "code"
    masks = [~cells.matches("" if is_exact else MISSING) for cells in column.stack]
    texts = [t for c, m in zip(column.stack, masks, strict=True) for t in compress(c.words, m)]
    found = number_texts(column.stack, masks, _exactness(texts, column))
    names, values = found.names, found.values
    is_pair = all(re.fullmatch(f"(?i){YES}|{NO}|{BIT}", name) for name in names)
    if len(names) > 2 and is_pair and not is_exact and column.kind == "number":
        # Sites write one answer as yes, TRUE and 1.
        says_yes = np.array([bool(re.fullmatch(f"(?i){YES}|1.*", name)) for name in names])
        names, values = ("no", "yes"), np.where(values < 0, -1, says_yes[values])
    elif not column.settings.exact_names:
        _check_one_coding(column)
    counts = np.bincount(values[values >= 0], minlength=len(names))
    if len(names) > MANY_VALUES and 2 * len(names) > counts.sum() and not column.settings.task:
        raise UsageError(
            f"Most rows have a value of their own in the target {column.name!r}, such as "
            f"{names[0]!r}. Correct dataset.label_column, or add task=classes if these are classes."
        )
    if single := [repr(name) for name, count in zip(names, counts, strict=True) if count == 1]:
        warn(f"These classes have one example each, and may be typing errors: {some_of(single)}.")
    return Targets("classes", names, values)


def _check_one_coding(column: RawColumn) -> None:
    """Refuse files of which one numbers the classes and another names them."""
    given = [each for each in column.numbers if each.cells.has_quantity.any()]
    numbered = [each for each in given if not each.is_wrong.any() and each.cells.has_digits]
    named = [each for each in given if not each.cells.has_digits and each.is_wrong.any()]
    if numbered and named:
        first, second = (
            each.cells.where(each.cells.has_quantity) for each in (numbered[0], named[0])
        )
        raise UsageError(
            f"{first}. {second}. Name the classes alike in every file, or add "
            "dataset.exact_names=true if these are different classes."
        )


def _exactness(texts: list[str], column: RawColumn) -> bool | None:
    """Check the number of names. Only among many single letters may letter case matter."""
    if len(distinct := set(texts)) > MOST_CATEGORIES:
        raise UsageError(
            f"The target {column.name!r} has {len(distinct):,} names, such as {texts[0]!r}, and "
            f"the limit is {MOST_CATEGORIES:,}. Are these the labels?"
        )
    exact = column.settings.exact_names
    letters = {text.lower() for text in distinct if len(text) == 1 and text.isalpha()}
    return False if exact is None and len(letters) <= 2 else exact
