"""An .npz file of `x_train`, `y_train`, `x_test` and `y_test`, read a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.listing import Entry, Listing, NamedImages, Source
from fedweave.datasets.names import SPLIT_NAMES, some_of, split_named, words_of
from fedweave.datasets.notes import note, warn
from fedweave.datasets.partition import SPLITS
from fedweave.datasets.sources.arrays import (
    as_image,
    as_names,
    has_channels_first,
    infer_range,
    widened,
)
from fedweave.datasets.sources.columns import may_have_role
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings, PixelRange

ROLES = {
    **dict.fromkeys(("x", "image", "images", "data"), "x"),
    **dict.fromkeys(("y", "label", "labels", "targets"), "y"),
    **dict.fromkeys(("client", "clients", "site", "sites"), "client"),
}
BLOCK_BYTES = 2**23
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)


class Member:
    """An array in the archive."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        with _archive(path) as archive, archive.open(name) as file:
            npy = np.lib.format
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, self._by_column, self.dtype = read_header(file)
            self._header_bytes = file.tell()
        if self.dtype.kind not in "biufSU" or not self.shape:
            raise UsageError(
                f"{self} is not an array of numbers or text, and is never unpickled. "
                "Save labels with .astype(str), and images in one size."
            )

    def __str__(self) -> str:
        return f"{self.name.removesuffix('.npy')} in {self.path}"

    def blocks(self) -> Iterator[NDArray[Any]]:
        rows, *row_shape = self.shape
        row_bytes = self.dtype.itemsize * math.prod(row_shape)
        step = max(1, rows if self._by_column else BLOCK_BYTES // max(1, row_bytes))
        with _archive(self.path) as archive, archive.open(self.name) as file:
            file.read(self._header_bytes)  # a seek would switch off the checksum
            for start in range(0, rows, step):
                count = min(step, rows - start)
                values = np.frombuffer(file.read(count * row_bytes), self.dtype)
                yield values.reshape((count, *row_shape), order="F" if self._by_column else "C")


def find(path: Path, settings: DatasetSettings) -> Source:
    return Source([path], lambda: _list(path, settings))


def _list(path: Path, settings: DatasetSettings) -> Listing:
    entries: list[Entry] = []
    images = []
    for split, members in _find_members(path).items():
        count = members["x"].shape[0]
        for member in members.values():
            if member.shape[0] != count:
                raise UsageError(f"{member} has {member.shape[0]} rows for {count} images.")
        if count:
            sites = _names(members["client"]) if "client" in members else [""] * count
            entries += map(Entry, _names(members["y"]), [split] * count, sites)
            images.append(members["x"])
    return Listing(entries, _images(images, settings.pixel_range))


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except DAMAGE as error:
        raise UsageError(f"{path} is not a whole .npz file from numpy.savez: {error}.") from error


def _find_members(path: Path) -> dict[str, dict[str, Member]]:
    with _archive(path) as archive:
        names = archive.namelist()
    found: dict[str, dict[str, Member]] = {}
    unused = []
    for name in names:
        words = [word for word in words_of(name.removesuffix(".npy")) if word not in SPLIT_NAMES]
        if len(words) == 1 and (role := ROLES.get(words[0])):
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
    _report_unused(unused, path)
    return {split: found[split] for split in SPLITS if split in found}


def _report_unused(names: list[str], path: Path) -> None:
    if telling := list(filter(may_have_role, names)):
        warn(
            f"These arrays of {path.name} look as if they hold labels, sites or splits, and are "
            f"not used: {some_of(telling)}. Only arrays such as x_train, y_train and client_train "
            "are read."
        )
    if others := [name for name in names if name not in telling]:
        note(f"These arrays of {path.name} are not used: {some_of(others)}.")


def _names(member: Member) -> list[str]:
    return as_names(np.concatenate(list(member.blocks())), member)


def _images(members: list[Member], pixel_range: PixelRange | None) -> NamedImages:
    channels_first = list(map(_has_channels_first, members))
    pixel_range = pixel_range or _infer_range(members)
    for member, is_first in zip(members, channels_first, strict=True):
        images = (image for block in member.blocks() for image in block)
        for row, image in enumerate(images):
            yield f"Row {row} of {member}", as_image(image, pixel_range, is_first)


def _has_channels_first(member: Member) -> bool:
    if member.dtype.kind in "SU":
        raise UsageError(f"{member} holds text, not pixels. For paths, use a CSV file.")
    if (is_first := has_channels_first(member.shape[1:])) is None:
        raise UsageError(
            f"{member} has shape {member.shape}. It should be images × height × width, with an "
            "axis of 1, 3 or 4 channels either before the height or after the width, or with none."
        )
    return is_first


def _infer_range(members: list[Member]) -> PixelRange:
    kinds = {member.dtype for member in members}
    if kinds == {np.dtype(np.uint8)}:
        return 0, 255
    extremes = [reduce(widened, member.blocks(), (0.0, 0.0)) for member in members]
    return infer_range(extremes, all(kind.kind in "iu" for kind in kinds), members[0].path)
