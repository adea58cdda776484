"""An .npz file of `x_train`, `y_train`, `x_test` and `y_test`, read a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.listing import Entry, Listing, NamedImages, Source
from fedweave.datasets.names import SPLIT_NAMES, split_named, words_of
from fedweave.datasets.partition import SPLITS
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings

ROLES = {
    **dict.fromkeys(("x", "image", "images", "data"), "x"),
    **dict.fromkeys(("y", "label", "labels", "targets"), "y"),
    **dict.fromkeys(("client", "clients", "site", "sites"), "client"),
}
CHANNELS = (1, 3, 4)
BLOCK_BYTES = 2**23
SLACK = 1e-3  # for the rounding of whatever scaled the pixels
# Floats that stay below this are unlikely to be on the scale of bytes.
DARKEST_WHITE = 32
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
    for name in names:
        words = [word for word in words_of(name.removesuffix(".npy")) if word not in SPLIT_NAMES]
        if len(words) == 1 and (role := ROLES.get(words[0])):
            members = found.setdefault(split_named(name) or "train", {})
            if (rival := members.setdefault(role, Member(path, name))).name != name:
                raise UsageError(
                    f"{rival} and {name.removesuffix('.npy')} mean the same. Drop one."
                )
    for split in ("train", *found):
        if missing := {"x", "y"} - found.get(split, {}).keys():
            held = ", ".join(name.removesuffix(".npy") for name in names[:20]) or "nothing"
            raise UsageError(f"{path} has no {min(missing)}_{split}. It holds {held}.")
    return {split: found[split] for split in SPLITS if split in found}


def _names(member: Member) -> list[str]:
    values = np.concatenate(list(member.blocks()))
    values = values.reshape(len(values), -1)
    if values.shape[1] != 1:
        is_binary = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
        if not is_binary or (values.sum(axis=1) != 1).any():
            raise UsageError(f"{member} should have one value or a one-hot row for each image.")
        values = values.argmax(axis=1)
    values = values.ravel()
    if values.dtype.kind == "f":
        if len(odd := values[~np.isfinite(values) | (values != values.round())]):
            raise UsageError(f"{member} holds {odd[0]}, which is no whole number and no name.")
        return [str(int(value)) for value in values.tolist()]
    if values.dtype.kind == "S":
        return [value.decode(errors="backslashreplace") for value in values.tolist()]
    return list(map(str, values.tolist()))


def _images(members: list[Member], pixel_range: tuple[float, float] | None) -> NamedImages:
    channels_first = list(map(_has_channels_first, members))
    black, white = pixel_range or _infer_range(members)
    for member, is_first in zip(members, channels_first, strict=True):
        images = (image for block in member.blocks() for image in block)
        for row, image in enumerate(images):
            if image.dtype != np.uint8 or (black, white) != (0, 255):
                scaled = (image.astype(np.float64) - black) / (white - black)
                image = np.where(np.isfinite(scaled), scaled.clip(0, 1), np.nan)
            yield f"Row {row} of {member}", np.moveaxis(image, 0, -1) if is_first else image


def _has_channels_first(member: Member) -> bool:
    if member.dtype.kind in "SU":
        raise UsageError(f"{member} holds text, not pixels. For paths, use a CSV file.")
    match member.shape:
        case (_, _, _):
            return False
        case (_, first, _, last) if (first in CHANNELS) != (last in CHANNELS):
            return first in CHANNELS
    raise UsageError(
        f"{member} has shape {member.shape}. It should be images × height × width, with an axis of "
        "1, 3 or 4 channels either before the height or after the width, or with none."
    )


def _infer_range(members: list[Member]) -> tuple[float, float]:
    """Over all splits together, so that they are scaled alike."""
    kinds = {member.dtype for member in members}
    if kinds == {np.dtype(np.uint8)}:
        return 0, 255
    are_whole = all(kind.kind in "iu" for kind in kinds)
    extremes = list(map(_extremes, members))
    low, high = min(low for low, _ in extremes), max(high for _, high in extremes)
    if low >= -1 - SLACK and high <= 1 + SLACK and not are_whole:
        return (0, 1) if low >= -SLACK else (-1, 1)
    darkest = min(extremes, key=lambda pair: pair[1])[1]
    if low >= -SLACK and high <= 255 + SLACK and (are_whole or darkest >= DARKEST_WHITE):
        return 0, 255
    if darkest <= 1 + SLACK and high >= DARKEST_WHITE:
        raise UsageError(
            f"{members[0].path} has pixels up to {darkest:g} in one split, and up to {high:g} in "
            "another. Save them on one scale."
        )
    raise UsageError(
        f"{members[0].path} has pixels from {low:g} to {high:g}, so their scale is unclear. "
        f"Say what black and white are, as in dataset.pixel_range=[{low:g},{high:g}]."
    )


def _extremes(member: Member) -> tuple[float, float]:
    low = high = 0.0
    for block in member.blocks():
        finite = block[np.isfinite(block)]
        low, high = min(low, float(finite.min(initial=0))), max(high, float(finite.max(initial=0)))
    return low, high
