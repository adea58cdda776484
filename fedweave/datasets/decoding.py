"""One image, from whatever form it comes in to bytes of the wanted size and channels."""

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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


class UnreadableError(Exception):
    """Says why, in words that follow the image's name."""


def decode_image(source: ImageLike, size: tuple[int, int] | None, channels: int | None) -> Pixels:
    """Height × width × channels. What is None stays as the image has it."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = _in_bytes(_open(source, size))
        mode = {1: "L", 3: "RGB", None: Image.getmodebase(image.mode).replace("P", "RGB")}[channels]
        if image.has_transparency_data:  # on white, as viewers show it
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(mode)
    except UnidentifiedImageError as error:
        raise UnreadableError("is not a readable image (damaged, or of another format)") from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UnreadableError(f"is not a readable image ({reason})") from error
    if size:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def _open(source: ImageLike, size: tuple[int, int] | None) -> "Image":
    from PIL import Image, ImageOps

    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return ImageOps.exif_transpose(source)
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    # Pillow warns of large images and odd tags, and refuses the images that are too large.
    with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
        if size:
            image.draft(None, (DRAFT_MARGIN * max(size),) * 2)
        return ImageOps.exif_transpose(image)


def _from_array(values: NDArray[Any]) -> "Image":
    from PIL import Image

    if values.dtype != np.uint8:
        if values.dtype.kind != "f" or not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its values are neither bytes nor floats from 0 to 1")
        values = np.round(values.astype(np.float32) * 255).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def _in_bytes(image: "Image") -> "Image":
    """Pillow would clip deeper images to 255, which turns them white."""
    if image.mode.startswith("I"):
        return _from_array(np.asarray(image) / 65535)
    return _from_array(np.asarray(image)) if image.mode == "F" else image
