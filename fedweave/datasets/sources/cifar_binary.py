"""CIFAR's binary version: records of one or two labels, and then three planes of 32×32 bytes."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedweave.datasets.decode_buffer import BufferedSplit
from fedweave.datasets.decoding import Pixels
from fedweave.datasets.images import ImageSet, Split, numbered_classes
from fedweave.datasets.listing import Source
from fedweave.errors import UsageError

IMAGE_BYTES = 3 * 32 * 32
RECORDS_AT_A_TIME = 256


class Layout(NamedTuple):
    train: tuple[str, ...]
    test: str
    class_names: str
    label_bytes: int  # CIFAR-100 has the coarse label first, and then the fine one


LAYOUTS = (
    Layout(
        tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt", 1
    ),
    Layout(("train.bin",), "test.bin", "fine_label_names.txt", 2),
)


def find_benchmark(folder: Path, contents: list[Path]) -> Source | None:
    present = {file.name.lower(): file for file in contents}
    for layout in LAYOUTS:
        names = (*layout.train, layout.test)
        if missing := [name for name in names if name not in present]:
            if len(missing) == len(names):
                continue
            raise UsageError(f"{folder} lacks {', '.join(missing)}. Unpack the archive again.")
        batches = [present[name] for name in names]
        class_names = present.get(layout.class_names, folder / layout.class_names)
        read = partial(_read, batches, class_names, layout.label_bytes)
        return Source([class_names, *batches], read)
    return None


def _read(batches: list[Path], class_names: Path, label_bytes: int) -> ImageSet:
    train, test = (_read_split(files, label_bytes) for files in (batches[:-1], batches[-1:]))
    if not class_names.exists():
        return ImageSet(train, test, numbered_classes(np.append(train.labels, test.labels)))
    content = class_names.read_bytes()
    lines = content.decode(json.detect_encoding(content), errors="backslashreplace").splitlines()
    return ImageSet(train, test, tuple(filter(None, map(str.strip, lines))))


def _read_split(files: list[Path], label_bytes: int) -> Split:
    labels = [block[:, label_bytes - 1].astype(np.int64) for block in _records(files, label_bytes)]
    pixels = (
        block[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).tobytes()
        for block in _records(files, label_bytes)
    )
    shape = (sum(map(len, labels)), 32, 32, 3)
    return BufferedSplit(np.broadcast_to(np.uint8(0), shape), np.concatenate(labels), pixels=pixels)


def _records(files: list[Path], label_bytes: int) -> Iterator[Pixels]:
    length = label_bytes + IMAGE_BYTES
    for path in files:
        if not (size := path.stat().st_size) or size % length:
            raise UsageError(
                f"{path} is not a whole CIFAR batch: it has {size} bytes, and a record has "
                f"{length}. Unpack the archive again."
            )
        with path.open("rb") as file:
            while block := file.read(RECORDS_AT_A_TIME * length):
                yield np.frombuffer(block, np.uint8).reshape(-1, length)
