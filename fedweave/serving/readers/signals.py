"""Reads windows of raw signals, from arrays and from npy and npz files."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.encoding.encoding import Floats
from fedweave.datasets.names import some_of, split_named, words_of
from fedweave.datasets.sources.members import DAMAGE
from fedweave.errors import UsageError
from fedweave.serving.readers.base import Found, Reader

BATCH_VALUES = 2**18
NAMING_WORDS = {"id", "ids", "subject", "subjects", "client", "clients", "site", "sites"}


class SignalReader(Reader):
    source = "npz"

    def open(self, paths: Sequence[str]) -> Iterator[Found]:
        for path in paths:
            arrays = _arrays_in(path)
            if not (found := [name for name, each in arrays.items() if self._fits(each)]):
                shapes = [f"{name} of {each.shape}".lstrip() for name, each in arrays.items()]
                raise self._misfit(f"{path} has {some_of(shapes, 6) or 'no arrays'}")
            for name in found:
                windows = arrays[name].reshape(-1, *self.model.shape)
                names = {"array": [name] * len(windows)} if len(found) > 1 else {}
                ids = _identifiers(arrays, split_named(name), len(windows))
                yield Found({**names, "window": range(len(windows)), **ids}, self._encode(windows))

    def read(self, examples: Any) -> Iterator[Floats]:
        try:
            windows = np.asarray(examples)
        except ValueError as error:
            raise self._misfit("The windows differ in shape") from error
        if not self._fits(windows) and windows.shape != (0,):
            raise self._misfit(f"The array has {windows.dtype} of shape {windows.shape}")
        return self._encode(windows.reshape(-1, *self.model.shape))

    def _fits(self, array: NDArray[Any]) -> bool:
        """Tell windows, or a single one, in the shapes that a run takes."""
        channels, length = shape = self.model.inputs.shape
        shapes = [shape, *([(length,), (length, 1)] if channels == 1 else [])]
        return array.dtype.kind in "biuf" and (array.shape[1:] in shapes or array.shape == shape)

    def _misfit(self, found: str) -> UsageError:
        return UsageError(
            f"{found}. The model takes {self.model.inputs.describe()}, as numbers of count × "
            "channels × length."
        )

    def _encode(self, windows: NDArray[Any]) -> Iterator[Floats]:
        assert self.model.encoding
        step = math.ceil(BATCH_VALUES / math.prod(self.model.shape))
        for start in range(0, len(windows), step):
            batch = windows[start : start + step]
            if (is_infinite := np.isinf(batch).any(axis=(1, 2))).any():
                raise UsageError(
                    f"Window {start + is_infinite.argmax()} holds infinity. Write NaN for a "
                    "missing value."
                )
            yield self.model.encoding.encode_signals(batch)


def _arrays_in(path: str) -> dict[str, NDArray[Any]]:
    try:
        if Path(path).suffix.lower() == ".npy":
            return {"an array": np.lib.format.open_memmap(path, "r")}
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, MemoryError, *DAMAGE) as error:
        raise UsageError(f"{path} is not a readable npy or npz file: {error}") from error


def _identifiers(arrays: dict[str, NDArray[Any]], split: str | None, count: int) -> dict[str, Any]:
    """Return the arrays that name the windows of a split, such as `id` or `subject_test`."""
    return {
        word: each.astype(str).tolist() if each.dtype.kind == "S" else each.tolist()
        for name, each in arrays.items()
        if each.shape == (count,) and split_named(name) == split
        for word in ["_".join(word for word in words_of(name) if not split_named(word))]
        if NAMING_WORDS.intersection(words_of(name))
    }
