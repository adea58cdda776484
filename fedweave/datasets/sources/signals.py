"""Reads arrays of count × channels × length as signals, and tells them from images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.notes import how_to_ignore, ignored, note, warn
from fedweave.datasets.sources.members import Member, infer_pixel_range
from fedweave.errors import UsageError

MOST_CHANNELS = 4096
LONGEST = 2**20
MOST_VALUES = 2**31
LARGEST_VALUE = 1e30
SAMPLE, SMOOTHER = 64, 3  # windows that are looked at; times, for a warning
SLENDER = 4  # times as long as it has channels, a window is no picture
AS_SIGNALS = "If it holds signals, add dataset.kind=signal."


def are_surely_signals(members: Sequence[Member]) -> bool:
    """Tell long, narrow arrays of floats whose values are on no scale that pixels have."""
    for member in members:
        if member.dtype.kind != "f" or len(member.shape) != 3:
            return False
        if not 0 < SLENDER * min(member.shape[1:]) <= max(member.shape[1:]):
            return False
    if sum(math.prod(member.shape) for member in members) > MOST_VALUES:
        return False  # they would be refused, and looking at them would take long
    try:
        infer_pixel_range(members)
    except UsageError:
        return True
    return False


class SignalArrays:
    """The members that hold windows. Their headers are checked before any value is read."""

    def __init__(self, members: Sequence[Member], settings: DatasetSettings) -> None:
        shapes = [_window_shape(member, settings) for member in members]
        for member, shape in zip(members, shapes, strict=True):
            if shape != shapes[0]:
                raise UsageError(
                    f"{member} has shape {member.shape}, and {members[0]} has {members[0].shape}. "
                    "Give all windows the same channels and length."
                )
        self._members, self._shape = members, (sum(each.shape[0] for each in members), *shapes[0])
        if (count := math.prod(self._shape)) > MOST_VALUES:
            raise UsageError(
                f"{members[0].path} holds {count:,} values, and the limit is {MOST_VALUES:,}. "
                "Save fewer or shorter windows."
            )

    def read(self) -> NDArray[Any]:
        """Return all windows, in the narrowest floats that hold their values."""
        widest = np.result_type(np.float16, *(member.dtype for member in self._members))
        values, filled, missing = np.empty(self._shape, f"f{min(widest.itemsize, 8)}"), 0, 0
        for member in self._members:
            start = filled
            for block in member.blocks():
                windows = block.reshape(len(block), *self._shape[1:])
                _check_values(windows, member, filled - start)
                missing += int(np.isnan(windows).sum())
                values[filled : (filled := filled + len(block))] = windows
        if missing == values.size:
            raise UsageError(f"{self._members[0]} holds only NaN.")
        if missing:
            note(f"{missing} values are NaN. They count as missing, and get their channel's mean.")
        _warn_if_reshaped(values[:: len(values) // SAMPLE + 1], self._members[0])
        return values


def _window_shape(member: Member, settings: DatasetSettings) -> tuple[int, int]:
    match member.shape if member.dtype.kind in "biuf" else None:
        case None:
            raise UsageError(f"{member} holds text, not the numbers of signals.")
        case (_, length) | (_, length, 1) if length:
            channels = 1
        case (_, channels, length) if channels and length:
            pass
        case _:
            raise UsageError(
                f"{member} has shape {member.shape}. Signals are count × channels × length, or "
                "count × length."
            )
    if channels > length and not ignored("axis_order", settings):
        raise UsageError(
            f"{member} has shape {member.shape}, which means {channels} channels of {length} "
            "steps. If the last two axes are swapped, save x.transpose(0, 2, 1). If they are "
            f"right, add {how_to_ignore('axis_order', settings)}."
        )
    if channels > MOST_CHANNELS or length > LONGEST:
        raise UsageError(
            f"{member} has {channels:,} channels of {length:,} steps, and the limits are "
            f"{MOST_CHANNELS:,} and {LONGEST:,}."
        )
    return channels, length


def _warn_if_reshaped(windows: NDArray[Any], member: Member) -> None:
    """Warn of windows that are far smoother when their values are read as steps × channels."""
    count, channels, length = windows.shape
    stored = np.nan_to_num(windows.astype(np.float64))
    undone = stored.reshape(count, length, channels).transpose(0, 2, 1)
    if length > 1 and np.abs(np.diff(stored)).mean() > SMOOTHER * np.abs(np.diff(undone)).mean():
        warn(
            f"{member} looks as if it was reshaped from steps × channels, and not transposed, "
            "which mixes its channels. If so, save "
            f"x.reshape(-1, {length}, {channels}).transpose(0, 2, 1)."
        )


def _check_values(windows: NDArray[Any], member: Member, first_row: int) -> None:
    if windows.dtype.kind != "f":
        return
    if (is_wild := np.abs(windows) > min(LARGEST_VALUE, float(np.finfo(windows.dtype).max))).any():
        row, channel, step = np.unravel_index(is_wild.argmax(), windows.shape)
        raise UsageError(
            f"Row {first_row + row} of {member} holds {windows[row, channel, step]} in channel "
            f"{channel}, and the limit is ±{LARGEST_VALUE:g}. Write NaN for a missing value."
        )
