"""Reads the arrays of an .npz file a block at a time, and never unpickles one."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.core.settings.inputs import PixelRange
from fedweave.datasets.sources.arrays import infer_range, widened
from fedweave.errors import UsageError

BLOCK_BYTES = 2**23
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)


class Member:
    """An array in the archive."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        with open_archive(path) as archive, archive.open(name) as file:
            npy = np.lib.format
            is_first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, self._by_column, self.dtype = read_header(file)
            self._header_bytes = file.tell()
        if self.dtype.kind not in "biufSU" or not self.shape:
            raise UsageError(
                f"{self} is not an array of numbers or text, and is never unpickled. "
                "Save labels with .astype(str), and examples in one size."
            )

    def __str__(self) -> str:
        return f"{self.name.removesuffix('.npy')} in {self.path}"

    def blocks(self) -> Iterator[NDArray[Any]]:
        rows, *row_shape = self.shape
        row_bytes = self.dtype.itemsize * math.prod(row_shape)
        step = max(1, rows if self._by_column else BLOCK_BYTES // max(1, row_bytes))
        with open_archive(self.path) as archive, archive.open(self.name) as file:
            file.read(self._header_bytes)  # a seek would switch off the checksum
            for start in range(0, rows, step):
                count = min(step, rows - start)
                values = np.frombuffer(file.read(count * row_bytes), self.dtype)
                yield values.reshape((count, *row_shape), order="F" if self._by_column else "C")

    def read(self) -> NDArray[Any]:
        return np.concatenate(list(self.blocks()))


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except DAMAGE as error:
        raise UsageError(f"{path} is not a whole .npz file from numpy.savez: {error}.") from error


def infer_pixel_range(members: Sequence[Member]) -> PixelRange:
    kinds = {member.dtype for member in members}
    if kinds == {np.dtype(np.uint8)}:
        return 0, 255
    extremes = [reduce(widened, member.blocks(), (0.0, 0.0)) for member in members]
    return infer_range(extremes, all(kind.kind in "iu" for kind in kinds), members[0].path)
