"""The four IDX files of the MNIST family, gzipped or not."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from fedweave.datasets.decoding import Pixels
from fedweave.datasets.images import ImageSet, ImageShape, Split, numbered_classes
from fedweave.datasets.readers import visible
from fedweave.errors import UsageError

NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTES = 0x0800


def find(folder: Path) -> list[Path]:
    # Some unpackers write `train-images.idx3-ubyte`.
    present = {
        file.name.lower().removesuffix(".gz").replace(".", "-"): file
        for file in visible(folder)
        if file.is_file()
    }
    missing = [name for name in NAMES if name not in present]
    if len(missing) == len(NAMES):
        return []
    if missing:
        raise UsageError(f"{folder} lacks {', '.join(missing)}.")
    return [present[name] for name in NAMES]


def read(files: list[Path], shape: ImageShape) -> ImageSet:
    train, test = (
        Split(_read_array(images, 3)[..., None], _read_array(labels, 1).astype(np.int64))
        for images, labels in (files[:2], files[2:])
    )
    return ImageSet(train, test, numbered_classes(train, test))


def _read_array(path: Path, dimensions: int) -> Pixels:
    content = path.read_bytes()
    try:
        if content.startswith(GZIP_MAGIC):
            content = gzip.decompress(content)
        magic, *shape = np.frombuffer(content, ">u4", count=1 + dimensions).tolist()
        if magic != UNSIGNED_BYTES + dimensions:
            raise ValueError("its header is of another kind")
        return np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions)).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole IDX file: {error}") from error
