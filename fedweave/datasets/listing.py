"""What a source says about its images, before any is decoded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedweave.datasets.decoding import Picture
from fedweave.datasets.images import ImageSet


class Entry(NamedTuple):
    label: str
    split: str = "train"  # or validation, or test
    site: str = ""


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    pictures: Iterable[tuple[str, Picture]]  # in the same order, each with a name for messages
    classes: tuple[str, ...] = ()  # if the source numbers them itself
    sorted_by_class: bool = False

    @classmethod
    def of(cls, data: ImageSet) -> Self:
        splits = {"train": data.train, "test": data.test}
        return cls(
            [Entry(data.classes[label], name) for name in splits for label in splits[name].labels],
            (("An image", image) for split in splits.values() for image in split.images),
            data.classes,
        )
