"""Describes a device's images, and settles how all the devices of a run read theirs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated

from annotated_types import Ge, Le

from fedweave.core.settings.inputs import DatasetSettings, PixelRange
from fedweave.core.settings.values import Real, Section
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.decoding.depth import as_key
from fedweave.datasets.decoding.inspection import sizes_and_depth
from fedweave.datasets.decoding.size_and_range import LARGEST_KEPT_SIDE, SMALLEST_SIDE, common_size
from fedweave.datasets.images import Size
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import collecting_notes
from fedweave.datasets.sources.own import find_path, find_source
from fedweave.errors import RefusalError, RunError

Side = Annotated[int, Ge(SMALLEST_SIDE), Le(LARGEST_KEPT_SIDE)]


class DeviceImages(Section):
    """What a device tells the server of its images before a run."""

    size: tuple[Side, Side] = (SMALLEST_SIDE, SMALLEST_SIDE)  # that it would choose for itself
    pixel_range: tuple[Real, Real] | None = None  # of pixels with more than 8 bits
    is_range_guessed: bool = False


def describe_images(settings: DatasetSettings) -> DeviceImages:
    """Look at the headers of a device's own images."""
    with collecting_notes():  # loading repeats them
        listing = find_source(find_path(settings), settings).read()
        sizes, guessed = sizes_and_depth(listing, needs_range=not settings.pixel_range)
    return DeviceImages(
        size=agree_on_size(sizes.elements()),
        pixel_range=settings.pixel_range or guessed,
        is_range_guessed=bool(guessed),
    )


def agree_on_size(sizes: Iterable[Size]) -> Size:
    """Return the size that a simulation would give such images, if every network takes it."""
    counts = Counter(sizes)
    height, width = common_size(counts, None) if counts else (0, 0)
    return max(height, SMALLEST_SIDE), max(width, SMALLEST_SIDE)


def agree_on_pixel_range(devices: Mapping[int, DeviceImages]) -> PixelRange | None:
    """Return the range of the devices' deep pixels, and refuse guesses that differ."""
    by_range = defaultdict(list)
    for client in sorted(devices):
        if pixel_range := devices[client].pixel_range:
            by_range[pixel_range].append(client)
    if len(by_range) > 1 and any(each.is_range_guessed for each in devices.values()):
        found = [f"{as_key(each)} on device {some_of(by_range[each])}" for each in sorted(by_range)]
        raise RunError(
            f"The devices would read one pixel value as different shades: {'; '.join(found)}. "
            "Set pixel_range under [dataset] in each device.toml: the same for all, unless their "
            "cameras differ in depth."
        )
    return next(iter(by_range)) if len(by_range) == 1 else None


def check_pixel_range(data: CachedSet, own: DatasetSettings, run: DatasetSettings) -> None:
    """Make the same check on a device that is new to a run."""
    if not own.pixel_range and data.pixel_range not in (None, run.pixel_range):
        agreed = as_key(run.pixel_range) if run.pixel_range else "none"
        raise RefusalError(
            f"it would guess the range of its deep pixels, and the run has {agreed}. "
            "Set pixel_range under [dataset] in its device.toml"
        )
