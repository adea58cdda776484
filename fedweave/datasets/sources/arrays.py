"""Interprets labels and pixels that come as plain numbers, as in .npz files and LEAF's JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import PixelRange
from fedweave.datasets.decoding.depth import FULL_RANGE, range_of_depth, scaled
from fedweave.datasets.decoding.size_and_range import unclear_scale
from fedweave.datasets.images import ImageSet, Labels, Size
from fedweave.datasets.notes import note
from fedweave.datasets.streaming import StreamedSet
from fedweave.errors import UsageError

CHANNELS = (1, 3, 4)
SLACK = 1e-3  # for the rounding of whatever scaled the pixels
# Floats that stay below this are unlikely to be on the scale of bytes.
DARKEST_WHITE = 32


def as_names(values: NDArray[Any], where: object) -> list[str]:
    """Return the name of each example's class or site."""
    values = values.reshape(len(values), -1)
    if values.shape[1] != 1:
        is_binary = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
        if not is_binary or (values.sum(axis=1) != 1).any():
            raise UsageError(f"{where} should have one value or a one-hot row for each example.")
        values = values.argmax(axis=1)
    values = values.ravel()
    if values.dtype.kind == "f":
        if len(odd := values[~np.isfinite(values) | (values != values.round())]):
            raise UsageError(f"{where} holds {odd[0]}, which is no whole number and no name.")
        return [str(int(value)) for value in values.tolist()]
    if values.dtype.kind == "S":
        return [value.decode(errors="backslashreplace") for value in values.tolist()]
    return list(map(str, values.tolist()))


def has_channels_first(shape: tuple[int, ...]) -> bool | None:
    """Tell whether the channels come first. Return None if the shape is not clearly an image's."""
    match shape:
        case (_, _):
            return False
        case (first, _, last) if (first in CHANNELS) != (last in CHANNELS):
            return first in CHANNELS
    return None


def size_of(shape: Sequence[int], channels_first: bool) -> Size:
    height, width, *_ = shape[1:] if channels_first else shape
    return height, width


def as_image(values: NDArray[Any], pixel_range: PixelRange, channels_first: bool) -> NDArray[Any]:
    if values.dtype != np.uint8 or pixel_range != (0, 255):
        values = scaled(values, pixel_range)
    return np.moveaxis(values, 0, -1) if channels_first else values


def widened(extremes: PixelRange, values: NDArray[Any]) -> PixelRange:
    """Widen the extremes so that they hold `values` too."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    return min(extremes[0], low), max(extremes[1], high)


def infer_range(extremes: list[PixelRange], are_whole: bool, where: object) -> PixelRange:
    """Infer black and white from the extremes of all splits, so that they are scaled alike."""
    low, high = min(low for low, _ in extremes), max(high for _, high in extremes)
    if low >= -1 - SLACK and high <= 1 + SLACK and not are_whole:
        black = 0 if low >= -SLACK else -1
        note(f"The pixels are taken to run from {black} to 1. Set dataset.pixel_range otherwise.")
        return black, 1
    darkest = min(high for _, high in extremes)
    if low >= -SLACK and high <= 255 + SLACK and (are_whole or darkest >= DARKEST_WHITE):
        return 0, 255
    if darkest <= 1 + SLACK and high >= DARKEST_WHITE:
        raise UsageError(
            f"{where} has pixels up to {darkest:g} in one split, and up to {high:g} in "
            "another. Save them on one scale."
        )
    if are_whole and low >= 0 and darkest > 255 and high <= FULL_RANGE[1]:
        return range_of_depth(high)
    raise unclear_scale(where, (low, high))


def if_deep(inferred: PixelRange) -> PixelRange | None:
    """Return a range of more than 8 bits, which new images need too. Any other gives None."""
    return inferred if inferred[1] > 255 else None


def numbered_classes(labels: Sequence[int] | Labels) -> tuple[str, ...]:
    """Name the classes of a source that has only numbers."""
    highest = int(np.max(labels, initial=0))
    if highest > len(labels):
        raise UsageError(f"dataset.path holds the label {highest}; labels should count from 0.")
    return tuple(map(str, range(highest + 1)))


def as_stream(data: ImageSet, folder: Path) -> StreamedSet:
    """Stream arrays that were read from several files, if those belong together."""
    for split in (data.train, data.test):
        if len(split.images) != len(split):
            raise UsageError(
                f"{folder} has a split of {len(split.images)} images and {len(split)} labels."
            )
    if (shape := data.test.images.shape[1:]) != data.shape:
        raise UsageError(
            f"{folder} has training images of shape {data.shape}, and test images of {shape}."
        )
    return StreamedSet.of(data)
