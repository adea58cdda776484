"""A folder for each class, under `train/` and under `test/`."""

import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedweave.datasets.decoding import IMAGE_SUFFIXES
from fedweave.datasets.images import ImageSet, ImageShape, Split, decode_image
from fedweave.datasets.readers import visible
from fedweave.errors import UsageError


def find(folder: Path) -> list[Path]:
    return [
        file
        for split in visible(folder)
        if split.name.lower() in ("train", "test")
        for class_folder in visible(split)
        for file in visible(class_folder)
        if file.suffix.lower() in IMAGE_SUFFIXES
    ]


def read(files: list[Path], shape: ImageShape) -> ImageSet:
    splits: dict[str, dict[str, list[Path]]] = {
        name: defaultdict(list) for name in ("train", "test")
    }
    for file in files:
        # macOS spells accents in file names differently from other systems.
        class_name = unicodedata.normalize("NFC", file.parent.name)
        splits[file.parents[1].name.lower()][class_name].append(file)
    root = files[0].parents[2]
    for name, by_class in splits.items():
        if not by_class:
            raise UsageError(f"{root} has no images under {name}/<class>/.")
    if unknown := sorted(splits["test"].keys() - splits["train"].keys()):
        raise UsageError(f"{root}: test/{unknown[0]} has no folder of the same name under train/.")
    numbered = all(name.isdecimal() for name in splits["train"])
    classes = tuple(sorted(splits["train"], key=int if numbered else str))
    train, test = (_read_split(by_class, classes, shape) for by_class in splits.values())
    return ImageSet(train, test, classes)


def _read_split(
    by_class: dict[str, list[Path]], classes: tuple[str, ...], shape: ImageShape
) -> Split:
    # Classes are interleaved, so that the first N rows hold them all in proportion.
    rows = sorted(
        (position / len(by_class[name]), label, file)
        for label, name in enumerate(classes)
        for position, file in enumerate(by_class[name])
    )
    images = np.stack([decode_image(file, shape, str(file)) for _, _, file in rows])
    return Split(images, np.array([label for _, label, _ in rows], np.int64))
