"""Labels and pixels that come as plain numbers, in .npz files and in LEAF's JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.choices import again_in_range, unclear_scale
from fedweave.datasets.depth import FULL_RANGE, range_of_depth, scaled
from fedweave.datasets.notes import note
from fedweave.errors import UsageError
from fedweave.settings.inputs import PixelRange

CHANNELS = (1, 3, 4)
SLACK = 1e-3  # for the rounding of whatever scaled the pixels
# Floats that stay below this are unlikely to be on the scale of bytes.
DARKEST_WHITE = 32


def as_names(values: NDArray[Any], where: object) -> list[str]:
    """Of the class or the site of each image."""
    values = values.reshape(len(values), -1)
    if values.shape[1] != 1:
        is_binary = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
        if not is_binary or (values.sum(axis=1) != 1).any():
            raise UsageError(f"{where} should have one value or a one-hot row for each image.")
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
    """None if the shape is not clearly that of one image."""
    match shape:
        case (_, _):
            return False
        case (first, _, last) if (first in CHANNELS) != (last in CHANNELS):
            return first in CHANNELS
    return None


def as_image(values: NDArray[Any], pixel_range: PixelRange, channels_first: bool) -> NDArray[Any]:
    if values.dtype != np.uint8 or pixel_range != (0, 255):
        values = scaled(values, pixel_range)
    return np.moveaxis(values, 0, -1) if channels_first else values


def widened(extremes: PixelRange, values: NDArray[Any]) -> PixelRange:
    """So that they hold `values` too."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    return min(extremes[0], low), max(extremes[1], high)


def infer_range(extremes: list[PixelRange], are_whole: bool, where: object) -> PixelRange:
    """From the extremes of all splits together, so that they are scaled alike."""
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
        raise again_in_range(range_of_depth(high))
    raise unclear_scale(where, (low, high))
