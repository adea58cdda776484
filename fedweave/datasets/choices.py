"""The size and the pixel range of a data set whose keys leave them open.

Both depend on every image. So a decode starts with the images as they come, which suits most data,
and starts again if what it meets calls for a choice.
"""

import math
from collections import Counter
from statistics import median_low
from typing import Any

from fedweave.datasets.depth import Levels, Scale, as_key, narrower_range
from fedweave.datasets.notes import note, warn
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings, PixelRange

Size = tuple[int, int]
"""Height and width."""

# Every built-in network takes these sides, and trains on them without a GPU.
SMALLEST_SIDE, LARGEST_SIDE = 32, 64
LARGEST_KEPT_SIDE = 256  # a size above this comes from a camera, and was not meant for training
MOST_DARK_IMAGES = 0.1
FEWEST_GREY_LEVELS = 32


class DecodeAgain(Exception):  # noqa: N818 (it is no error)
    """Asks for another decode, with values for `dataset.*` keys that had none."""

    def __init__(self, **keys: Any) -> None:
        self.keys = keys


def choose_size(sizes: Counter[Size], max_size: int | None) -> Size:
    """The size of most images, or else a square of about the median area."""
    ((size, count),) = sizes.most_common(1)
    if 2 * count <= sizes.total() or max(size) > (max_size or LARGEST_KEPT_SIDE):
        side = math.isqrt(median_low(map(math.prod, sizes.elements())))
        side = min(max(side, SMALLEST_SIDE), max_size or LARGEST_SIDE)
        size = (side, side)
    least, most = (pick(sizes, key=math.prod) for pick in (min, max))
    if least == most:  # portrait and landscape
        most = next(other for other in sizes if other != least)
    note(
        f"The images have {len(sizes)} sizes, from {_shown(least)} to {_shown(most)} pixels, and "
        f"are all resized to {_shown(size)}. Set dataset.size for another size."
    )
    return size


def again_smaller(side: int) -> DecodeAgain:
    note(f"The images are brought down to {side}×{side}. Set dataset.size for another size.")
    return DecodeAgain(size=(side, side))


def review_range(scale: Scale, contrast: int, settings: DatasetSettings) -> None:
    """After a decode, in which two values of one image differed by `contrast` at most."""
    where, seen = settings.path or settings.repo, scale.seen
    if scale.pixel_range:
        if not seen and settings.name in ("folder", "hub"):
            warn("dataset.pixel_range changes nothing, since no image has more than 8 bits.")
    elif not settings.skip_corrupt and not all(levels.is_usual for levels in seen):
        raise unclear_scale(where, _span(seen))
    elif found := narrower_range(seen):
        if settings.reads_as_released:
            warn(
                f"The 16-bit images use only {_bits(found)} bits, and dataset.reading=1 reads them "
                f"over the whole range, so they are too dark. A new run takes {as_key(found)}."
            )
            return
        if any(levels.is_float for levels in seen):
            raise UsageError(
                f"{where} has images of {_bits(found)} bits, and others of floats. "
                "Save them on one scale."
            )
        raise again_in_range(found)
    _warn_of_lost_contrast(scale, contrast)


def again_in_range(found: PixelRange) -> DecodeAgain:
    note(f"The pixels use {_bits(found)} of their 16 bits, and are read as with {as_key(found)}.")
    return DecodeAgain(pixel_range=found)


def unclear_scale(where: object, span: PixelRange) -> UsageError:
    return UsageError(
        f"{where} has pixels from {span[0]:g} to {span[1]:g}, so their scale is unclear. "
        f"Say what black and white are, as in {as_key(span)}."
    )


def _warn_of_lost_contrast(scale: Scale, contrast: int) -> None:
    dark = [levels for levels in scale.seen if levels.is_dark(scale.pixel_range)]
    if len(dark) > MOST_DARK_IMAGES * len(scale.seen):
        warn(
            f"{len(dark)} of the {len(scale.seen)} images with more than 8 bits stay in the "
            "darkest sixteenth of the range. If the images differ in depth, save them on one "
            f"scale. Or brighten them all, as in {as_key(_span(dark))}."
        )
    elif 0 < contrast < FEWEST_GREY_LEVELS:
        remedy = (
            f"Narrow their range, as in {as_key(_span(scale.seen))}."
            if any(levels.low < levels.high for levels in scale.seen)
            else "Check the range in which they were saved, and dataset.pixel_range."
        )
        warn(f"No image spans more than {contrast + 1} of the 256 grey levels. {remedy}")


def _span(seen: list[Levels]) -> PixelRange:
    low, high = min(levels.low for levels in seen), max(levels.high for levels in seen)
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _shown(size: Size) -> str:
    return f"{size[1]}×{size[0]}"


def _bits(pixel_range: PixelRange) -> int:
    return int(pixel_range[1]).bit_length()
