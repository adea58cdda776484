"""Reads an .npz file of `x_train`, `y_train`, `x_test` and `y_test`, a block at a time."""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from fedweave.core.settings.inputs import DatasetSettings, PixelRange
from fedweave.datasets.images import SPLITS, Size
from fedweave.datasets.listing import Entry, Inspection, Listing, NamedImages, Source
from fedweave.datasets.names import SPLIT_NAMES, some_of, split_named, words_of
from fedweave.datasets.notes import collecting_notes, doubt, how_to_ignore, ignored, note, warn
from fedweave.datasets.sources.arrays import (
    as_image,
    as_names,
    has_channels_first,
    if_deep,
    size_of,
)
from fedweave.datasets.sources.columns import is_decisive, may_have_role, place_or_split
from fedweave.datasets.sources.members import Member, infer_pixel_range, open_archive
from fedweave.datasets.sources.signals import AS_SIGNALS, SignalArrays, are_surely_signals
from fedweave.datasets.sources.subjects import subject_columns, with_subjects
from fedweave.datasets.tables.table import Targets
from fedweave.errors import UsageError

ROW_NUMBERS = {"idx", "idxs", "index", "indexes", "indices", "inds", "rows"}
ROLES = {
    **dict.fromkeys(("x", "image", "images", "data"), "x"),
    **dict.fromkeys(("y", "label", "labels", "targets"), "y"),
    **dict.fromkeys(("client", "clients", "site", "sites"), "client"),
}


class ImageArrays:
    """The members that hold images, which are all scaled alike."""

    def __init__(self, members: list[Member], given_range: PixelRange | None) -> None:
        self._channels_first = {member: _has_channels_first(member) for member in members}
        self._given_range = given_range

    def inspect(self) -> Inspection:
        sizes: Counter[Size] = Counter()
        for member, is_first in self._channels_first.items():
            sizes[size_of(member.shape[1:], is_first)] += member.shape[0]
        return Inspection(sizes, None if self._given_range else if_deep(self._range))

    def read(self) -> NamedImages:
        for member, is_first in self._channels_first.items():
            images, name = (image for block in member.blocks() for image in block), str(member)
            for row, image in enumerate(images):
                yield f"Row {row} of {name}", as_image(image, self._range, is_first)

    @cached_property
    def _range(self) -> PixelRange:
        members = list(self._channels_first)
        try:
            return self._given_range or infer_pixel_range(members)
        except UsageError as error:
            if len(members[0].shape) == 3:
                raise UsageError(f"{error} {AS_SIGNALS}") from error
            raise


def find(path: Path, settings: DatasetSettings) -> Source[Listing]:
    return Source([path], lambda: _list(path, settings))


def holds_signals(path: Path, settings: DatasetSettings) -> bool:
    """Tell whether the file is said to hold signals, or can hold nothing else."""
    if settings.kind or settings.size or settings.channels or settings.pixel_range:
        return settings.kind == "signal"
    with collecting_notes():  # the listing repeats them
        found = _find_members(path, settings)
        held = [members["x"] for members in found.values() if members["x"].shape[0]]
        return bool(held) and are_surely_signals(held)


def _list(path: Path, settings: DatasetSettings) -> Listing:
    found = _find_members(path, settings)
    subjects: dict[str, list[str]] = {
        role: [] for members in found.values() for role in members if role not in ROLES.values()
    }
    if settings.group_column and not subjects:
        raise UsageError(
            f"{path} has no array {settings.group_column}. Correct dataset.group_column."
        )
    for members in found.values():
        count = members["x"].shape[0]
        for member in members.values():
            if member.shape[0] != count:
                raise UsageError(f"{member} has {member.shape[0]} rows for {count} examples.")
    if not (found := {split: members for split, members in found.items() if members["x"].shape[0]}):
        raise UsageError(f"{path} has no training examples.")
    inputs, are_signals = [each["x"] for each in found.values()], holds_signals(path, settings)
    if are_signals:
        listing = Listing([], list, signals=SignalArrays(inputs, settings).read)
    else:
        arrays = ImageArrays(inputs, settings.pixel_range)
        listing = Listing([], arrays.read, inspect=arrays.inspect)
    labels, targets = _read_targets([each["y"] for each in found.values()], are_signals, settings)
    splits, sites = list[str](), list[str]()
    for split, members in found.items():
        count = members["x"].shape[0]
        splits += [split] * count
        sites += _names(members["client"]) if "client" in members else [""] * count
        for role, cells in subjects.items():
            cells += _subjects(members[role]) if role in members else [""] * count
    entries = with_subjects(list(map(Entry, labels, splits, sites)), subjects, (), settings)
    return listing._replace(entries=entries, targets=targets)


def _read_targets(
    members: list[Member], are_signals: bool, settings: DatasetSettings
) -> tuple[list[str], Targets | None]:
    """Return each example's class, or else no names and the targets of another task."""
    is_text = any(member.dtype.kind in "SU" for member in members)
    if settings.task == "classes" or not (settings.task or are_signals):
        # Whole numbers are the classes of images, however many of them there are.
        with suppress(*() if settings.task else (UsageError,)):
            return [name for member in members for name in _names(member)], None
    from fedweave.datasets.tables.targets import targets_of_array  # which imports pyarrow

    arrays = [np.array(_names(member)) if is_text else member.read() for member in members]
    for member, array in zip(members, arrays, strict=True):
        if array.ndim > 2 or not array.size or array[0].size != arrays[0][0].size:
            raise UsageError(
                f"{member} has shape {member.shape}. It should have one value for each example, "
                "or one row, which is as long in every split."
            )
    values = np.concatenate([array.reshape(len(array), -1) for array in arrays])
    targets = targets_of_array(values, settings, of_images=not are_signals)
    if targets.task == "classes":
        return [name for member in members for name in _names(member)], None
    return [""] * len(values), targets


def _find_members(path: Path, settings: DatasetSettings) -> dict[str, dict[str, Member]]:
    with open_archive(path) as archive:
        names = archive.namelist()
    found: dict[str, dict[str, Member]] = {}
    unused = []
    for name in names:
        is_ignored = ignored(name.removesuffix(".npy"), settings)
        if not is_ignored and (role := _role(_without_split(name), settings)):
            members = found.setdefault(split_named(name) or "train", {})
            if (rival := members.setdefault(role, Member(path, name))).name != name:
                raise UsageError(
                    f"{rival} and {name.removesuffix('.npy')} mean the same. Drop one."
                )
        else:
            unused.append(name.removesuffix(".npy"))
    for split in ("train", *found):
        if missing := {"x", "y"} - found.get(split, {}).keys():
            held = ", ".join(name.removesuffix(".npy") for name in names[:20]) or "nothing"
            raise UsageError(f"{path} has no {min(missing)}_{split}. It holds {held}.")
    lacking = {"split"} if len(found) == 1 else set()
    lacking |= set() if "client" in found["train"] else {"client"}
    _report_unused(
        [name for name in unused if not ignored(name, settings)], lacking, path, settings
    )
    return {split: found[split] for split in SPLITS if split in found}


def _without_split(name: str) -> list[str]:
    return [word for word in words_of(name.removesuffix(".npy")) if word not in SPLIT_NAMES]


def _role(words: list[str], settings: DatasetSettings) -> str | None:
    """Return x, y or client, or else the name of an array of subjects."""
    if len(words) == 1 and words[0] in ROLES:
        return ROLES[words[0]]
    name = "_".join(words)
    if settings.group_column:
        return settings.group_column if words == _without_split(settings.group_column) else None
    return name if subject_columns([name], settings) else None


def _subjects(member: Member) -> list[str]:
    values = member.read()
    return as_names(np.nan_to_num(values, nan=-1) if values.dtype.kind == "f" else values, member)


def _report_unused(
    names: list[str], lacking: set[str], path: Path, settings: DatasetSettings
) -> None:
    """Name the unused arrays. `lacking` has the roles that no used array fills."""
    only = "Only arrays such as x_train, y_train and client_train are read."
    for name in names:
        rest = "_".join(_without_split(name))
        # In `boxes_train` the split says whose boxes they are. In `test_rows` it is the content.
        role = place_or_split(name if rest in ROW_NUMBERS else rest)
        if is_decisive(name) or is_decisive(rest) or role in lacking:
            doubt(
                f"The array {name} of {path.name} looks as if it holds sites or splits. {only} "
                f"Save it so, or add {how_to_ignore(name, settings)}."
            )
    if telling := list(filter(may_have_role, names)):
        warn(
            f"These arrays of {path.name} look as if they hold labels, sites or splits, and are "
            f"not used: {some_of(telling)}. {only}"
        )
    if others := [name for name in names if name not in telling]:
        note(f"These arrays of {path.name} are not used: {some_of(others)}.")


def _names(member: Member) -> list[str]:
    return as_names(member.read(), member)


def _has_channels_first(member: Member) -> bool:
    if member.dtype.kind in "SU":
        raise UsageError(f"{member} holds text, not pixels. For paths, use a CSV file.")
    if (is_first := has_channels_first(member.shape[1:])) is None:
        raise UsageError(
            f"{member} has shape {member.shape}. It should be images × height × width, with an "
            "axis of 1, 3 or 4 channels either before the height or after the width, or with none. "
            f"{AS_SIGNALS}"
        )
    return is_first
