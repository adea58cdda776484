"""Decodes a source's images into a scratch file, so that they never have to fit in memory."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from fedweave.datasets.decoding import Picture, Pixels, UnreadableError, read_picture
from fedweave.datasets.images import ImageShape
from fedweave.datasets.listing import Listing
from fedweave.errors import UsageError
from fedweave.files import cache_root
from fedweave.settings.inputs import LONGEST_SIDE, DatasetSettings


class Spool:
    """The readable images in the source's order. Grey ones take a single channel."""

    def __init__(self, listing: Listing, settings: DatasetSettings) -> None:
        self.kept: list[int] = []
        self.skipped: list[str] = []
        self.shape: ImageShape = (0, 0, 0)
        self._settings, self._count = settings, len(listing.entries)
        self._first, self._edges = "", [0]
        self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for number, (origin, picture) in enumerate(_with_progress(listing)):
            try:
                self._add(picture, origin)
                self.kept.append(number)
            except UnreadableError as error:
                if not settings.skip_corrupt:
                    raise UsageError(
                        f"{origin} {error}. Replace or remove it, or add dataset.skip_corrupt=true."
                    ) from error
                self.skipped.append(f"{origin} {error}")

    def read(self, rows: Iterable[int]) -> Iterator[bytes]:
        """The images with these positions in `kept`, all in `shape`."""
        height, width, channels = self.shape
        for row in rows:
            self._file.seek(self._edges[row])
            pixels = self._file.read(self._edges[row + 1] - self._edges[row])
            is_whole = len(pixels) == height * width * channels
            yield pixels if is_whole else np.frombuffer(pixels, np.uint8).repeat(3).tobytes()

    def _add(self, picture: Picture, origin: str) -> None:
        channels = self._settings.channels
        pixels = read_picture(picture, self._settings.height_and_width, channels)
        # By content, since a grey image is often saved as a colour one.
        if pixels.shape[2] == 3 and _is_grey(pixels):
            pixels = pixels[..., :1]
        height, width, own_channels = pixels.shape
        self._first = self._first or origin
        if self.kept and (height, width) != self.shape[:2]:
            raise UsageError(
                f"{origin} is {width}×{height} pixels, but {self._first} is "
                f"{self.shape[1]}×{self.shape[0]}. Set one size for all, as in dataset.size=64."
            )
        if (channels or own_channels) > self.shape[2]:
            self.shape = (height, width, channels or own_channels)
            self._check_limits(origin)
        self._edges.append(self._edges[-1] + self._file.write(pixels.tobytes()))

    def _check_limits(self, origin: str) -> None:
        height, width, channels = self.shape
        if max(height, width) > LONGEST_SIDE:
            raise UsageError(
                f"{origin} is {width}×{height} pixels, and a side may have {LONGEST_SIDE} at most. "
                "Have the images resized, as in dataset.size=224."
            )
        needed = 2 * self._count * height * width * channels  # this file, and then the cache's
        if needed > (free := shutil.disk_usage(cache_root()).free + self._edges[-1]):
            raise UsageError(
                f"Decoding {self._count} images of {width}×{height} takes {needed / 1e9:.1f} GB in "
                f"{cache_root()}, which has {free / 1e9:.1f} GB free. "
                "Lower dataset.size, or set FEDWEAVE_CACHE to another disk."
            )


def _is_grey(pixels: Pixels) -> bool:
    return pixels[..., 0].tobytes() == pixels[..., 1].tobytes() == pixels[..., 2].tobytes()


def _with_progress(listing: Listing) -> Iterable[tuple[str, Picture]]:
    if not sys.stderr.isatty():
        return listing.pictures
    from rich.console import Console
    from rich.progress import track

    screen = Console(stderr=True)
    return track(listing.pictures, "decoding", len(listing.entries), console=screen, transient=True)
