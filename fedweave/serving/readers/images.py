"""Decodes images in the size and the range that a model was trained on."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from fedweave.core.settings.framing import Framing
from fedweave.datasets.decoding.depth import Scale
from fedweave.datasets.decoding.image import IMAGE_SUFFIXES, UnreadableError, decode_image
from fedweave.datasets.images import ImageLike, Pixels
from fedweave.datasets.sources.walking import walk
from fedweave.errors import UsageError
from fedweave.serving.readers.base import Found, Reader

BATCH = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageReader(Reader):
    is_range_given: bool = False  # by the user, for the images at hand, and so beyond doubt

    source, has_files = "folder", True

    def source_at(self, path: str) -> str | None:
        return source_of_images(path)

    def with_pixel_range(self, black: float, white: float) -> Self:
        if not -np.inf < black < white < np.inf:
            raise UsageError("--pixel-range takes two numbers, with the lower one first.")
        model = self.model.model_copy(update={"pixel_range": (black, white)})
        return replace(self, model=model, is_range_given=True)

    def open(self, paths: Sequence[str]) -> list[Found]:
        images = [image for path in paths for image in _images_at(path)]
        return [Found({"image": images}, self.read(images))]

    def read(self, examples: Iterable[ImageLike]) -> Iterator[Pixels]:
        is_array = isinstance(examples, np.ndarray) and examples.shape[2:] in ((), (1,), (3,), (4,))
        if is_array or isinstance(examples, str | bytes | Path):
            raise UsageError("Give a list of images, even if there is only one.")
        scale = Scale(self.model.pixel_range)
        decoded = (self._decode(image, number, scale) for number, image in enumerate(examples))
        while pixels := list(islice(decoded, BATCH)):
            yield np.stack(pixels)
        if not self.is_range_given:
            _check_range(scale)

    def _decode(self, image: ImageLike, number: int, scale: Scale) -> Pixels:
        height, width, channels = self.model.image_shape
        size = Framing.of(self.framing) or (height, width)
        try:
            return decode_image(image, size, channels, scale)
        except UnreadableError as error:
            name = image if isinstance(image, str | Path) else f"Image {number}"
            raise UsageError(f"{name} {error}.") from error


def source_of_images(path: str) -> str | None:
    if path.lower().endswith((".npz", ".csv")):
        return "npz" if path.lower().endswith(".npz") else "folder"
    return "folder" if Path(path).is_dir() and any(walk(path, IMAGE_SUFFIXES)) else None


def _images_at(word: str) -> list[str]:
    try:
        images = list(walk(word, IMAGE_SUFFIXES)) if Path(word).is_dir() else [word]
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not images:
        raise UsageError(f"{word} holds no image files.")
    return images


def _check_range(scale: Scale) -> None:
    """Refuse images of more than 8 bits if most do not fit the range, and warn if a few do not."""
    given = scale.pixel_range
    if not (odd := [each for each in scale.seen if each.is_dark(given) or each.is_glaring(given)]):
        return
    black, white = given or odd[0].usual_range
    finding = (
        f"{len(odd)} of {len(scale.seen)} images with more than 8 bits are nearly black or white "
        f"in the model's range of {black:g} to {white:g}."
    )
    if 2 * len(odd) > len(scale.seen):
        raise UsageError(
            f"{finding} Give their range, even if it is that one, with --pixel-range BLACK WHITE, "
            "or with_pixel_range(black, white) in Python."
        )
    log.warning("%s If theirs is another, predict them apart, with --pixel-range.", finding)
