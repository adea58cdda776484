"""One image, from whatever form it comes in to bytes of the wanted size and channels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.deep_colour import has_deep_colour, with_low_bytes
from fedweave.datasets.depth import Scale

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]
ImageLike: TypeAlias = "str | Path | bytes | Image | NDArray[Any]"
"""A file, its content, Pillow's image, or height × width (× channels) of bytes or 0-to-1 floats."""

# Pillow reads more, but hands some formats to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "TGA")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".tga"),
    *(".heic", ".heif", ".dcm", ".jxl"),  # unreadable, but never to be passed over in silence
)
# A JPEG decodes far faster at a fraction of its size. This margin keeps the result the same to
# within a few grey levels.
DRAFT_MARGIN = 4
QUARTER_TURNS = (5, 6, 7, 8)  # among the values of a camera's rotation tag


class UnreadableError(Exception):
    """Says why, in words that follow the image's name."""


def decode_image(
    source: ImageLike,
    size: tuple[int, int] | None,
    channels: int | None,
    scale: Scale | None = None,
) -> Pixels:
    """Height × width × channels. What is None stays as the image has it."""
    from PIL import Image

    with _naming_failures():
        image = _in_bytes(source, size, scale or Scale())
        mode = {1: "L", 3: "RGB", None: Image.getmodebase(image.mode).replace("P", "RGB")}[channels]
        if image.has_transparency_data:  # on white, as viewers show it
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(mode)
    if size:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def image_size(source: ImageLike) -> tuple[int, int]:
    """Height and width, from a file's header alone."""
    from PIL import ExifTags

    if isinstance(source, np.ndarray):
        return source.shape[0], source.shape[1]
    with _naming_failures(), _opened(source) as image:
        # Without this first test, Pillow decodes a PNG in search of the tag.
        turn = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation)
        return image.size if turn in QUARTER_TURNS else (image.height, image.width)


@contextmanager
def _naming_failures() -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError as error:
        raise UnreadableError("is not a readable image (damaged, or of another format)") from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UnreadableError(f"is not a readable image ({reason})") from error


@contextmanager
def _opened(source: "str | Path | bytes | Image") -> Iterator["Image"]:
    from PIL import Image

    if isinstance(source, Image.Image):
        yield source
        return
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    # Pillow warns of large images and odd tags, and refuses the images that are too large.
    with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
        yield image


def _in_bytes(source: ImageLike, size: tuple[int, int] | None, scale: Scale) -> "Image":
    """Upright, and in 8 bits. Pillow would clip deeper images to 255, which turns them white."""
    from PIL import ImageOps

    if isinstance(source, np.ndarray):
        is_deep = scale.pixel_range and source.dtype != np.uint8 and not _is_from_0_to_1(source)
        return _from_array(scale.apply(source) if is_deep else source)
    with _opened(source) as opened:
        is_file = opened is not source
        if size and is_file:
            opened.draft(None, (DRAFT_MARGIN * max(size),) * 2)
        is_deep_colour = is_file and has_deep_colour(opened)
        image = ImageOps.exif_transpose(opened)
    if is_deep_colour:
        with _opened(source) as opened:
            low_bytes = ImageOps.exif_transpose(with_low_bytes(opened))
        return _rescaled_colour(image, low_bytes, scale)
    if image.mode.startswith(("I", "F")):
        return _from_array(scale.apply(np.asarray(image)))
    return image


def _rescaled_colour(high_bytes: "Image", low_bytes: "Image", scale: Scale) -> "Image":
    high, low = (np.asarray(part, np.uint16)[..., :3] for part in (high_bytes, low_bytes))
    shares = scale.apply(256 * high + low)
    if not scale.pixel_range:
        return high_bytes
    image = _from_array(shares)
    if high_bytes.mode == "RGBA":
        image.putalpha(high_bytes.getchannel("A"))
    return image


def _from_array(values: NDArray[Any]) -> "Image":
    from PIL import Image

    if values.dtype != np.uint8:
        if not _is_from_0_to_1(values):
            raise ValueError("its values are neither bytes nor floats from 0 to 1")
        values = np.round(values.astype(np.float32) * 255).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def _is_from_0_to_1(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and bool(0 <= values.min() <= values.max() <= 1)
