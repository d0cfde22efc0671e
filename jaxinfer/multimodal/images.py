"""An image as a viewer would show it, in 8-bit RGB."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from jaxinfer.errors import Error, MediaError

MAX_PIXELS = 2**26
DECODING_BYTES = 12  # for each pixel: the image, and two copies of it on the way to RGB
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MOST_SCANS = 100  # of a JPEG. Encoders write about ten, and each is a pass over all the pixels
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Image.UnidentifiedImageError:
        raise MediaError(f"it is damaged, or none of {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large() from None
    except Exception as error:  # decoders raise every kind
        raise MediaError(f"it is damaged, or no {what}: {error!s:.200}") from None


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large()
    if not 0 < max(height, width) <= 200 * min(height, width):
        raise MediaError(f"it is {width} by {height}, and no side may be 200 times the other")


def _too_large() -> MediaError:
    return MediaError(f"it has more than {MAX_PIXELS:,} pixels", "media_budget_exceeded")


def open_image(data: bytes) -> Image.Image:
    """Checks what can be checked without decoding it. Of an animation it is the first frame."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    check_size(image.height, image.width)
    if image.format in ("JPEG", "MPO") and any(islice(_SCAN.finditer(data), _MOST_SCANS, None)):
        raise MediaError(f"it has more than {_MOST_SCANS} scans", "media_budget_exceeded")
    image.verify()
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, and with white behind whatever is transparent."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # `convert` would clip these at 255
        image = _narrowed(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _narrowed(image: Image.Image) -> Image.Image:
    """32-bit grey states no range, so it is taken to be the least that holds its values."""
    levels = np.nan_to_num(np.asarray(image))
    ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    white = next((top for top in ranges if levels.max() <= top), 65535)
    grey = (levels.astype(np.float32) * (256 / white)).clip(0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)


def patches_of(image: Image.Image, side: int, merged: int = 1) -> NDArray[np.uint8]:
    """A row for each patch, colour by colour. They go by squares of so many to a side."""
    rows, columns = (size // (side * merged) for size in (image.height, image.width))
    pixels = np.asarray(image)[: rows * merged * side, : columns * merged * side]
    squares = pixels.reshape(rows, merged, side, columns, merged, side, 3)
    return squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * side**2)
