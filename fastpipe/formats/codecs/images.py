"""The one decoder of image files: whatever Pillow reads, and JPEG faster through simplejpeg.

Every function raises a StoreError with the reason, and with the path where `data` has one.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.image_headers import (
    JPEG_MAGIC,
    PNG_MAGIC,
    ImageHeader,
    lacks_its_end,
    parse_header,
    skips_a_restart,
)
from fastpipe.support.extras import require
from fastpipe.support.files import FileBytes

MOST_PIXELS = 2**26  # a damaged header must not ask for gigabytes
# Pillow knows these, but they hold no pixels, or need another program to draw them.
_NOT_IMAGES = frozenset(["BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"])
# This leaves the antialiasing filter enough pixels to give nearly what a full decode would.
_LEAST_OVERSAMPLING = 1.5
_WIDE_MODES = {"I;": 16, "I": 32, "F": 32}  # their bits
# libjpeg's warnings that mean lost pixels. Cameras often write extraneous bytes, which do no harm.
_DAMAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d+ extraneous)")


def pillow() -> Any:
    return require("PIL.Image", extra="images", purpose="Reading images")


def image_suffixes() -> tuple[str, ...]:
    """Those of the formats that Pillow reads, in lower case, with the commonest first."""
    known = pillow().registered_extensions().items()
    others = (suffix for suffix, kind in known if kind in pillow().OPEN and kind not in _NOT_IMAGES)
    return ".jpg", ".jpeg", ".png", ".tif", *others


def most_reduction(extent: NDArray[np.number], scaled: NDArray[np.number]) -> NDArray[np.int64]:
    """By how much each image may shrink while it is decoded: 1, 2, 4 or 8. Sizes are (N, 2)."""
    room = (extent / scaled).min(1) / _LEAST_OVERSAMPLING
    reduction: NDArray[np.int64] = 1 << np.searchsorted([2, 4, 8], room, "right")
    return reduction


def read_header(data: bytes, previous: ImageHeader | None = None) -> ImageHeader:
    """Checks all that can be checked without decoding.

    A camera's frames nearly always share one header, so the `previous` one spares parsing it.
    """
    if not data.startswith((JPEG_MAGIC, PNG_MAGIC)):
        with _opened(data) as image:
            _refuse_wide(data, _WIDE_MODES.get(image.mode[:2], 8))
            return ImageHeader(image.size[::-1], b"", b"")
    if not (previous and previous.stored and data.startswith(previous.stored)):
        try:
            previous = parse_header(data)
        except ValueError as error:
            raise _refusal(data, error) from None
        _refuse_large(data, *previous.size)
        _refuse_wide(data, previous.bits)
    if lacks_its_end(data, previous.stored):
        raise _refusal(data, "it is cut short")
    return previous


def decode_image(
    data: bytes,
    reduction: int = 1,
    into: NDArray[np.uint8] | None = None,
    header: ImageHeader | None = None,
) -> NDArray[np.uint8]:
    """(H, W, 3), as Pillow's `convert("RGB")` gives it. `header` is `read_header(data)`, if known.

    With a `reduction` of 2, 4 or 8, a JPEG comes out so many times smaller, rounded up, which saves
    most of the inverse DCT. Other formats ignore it. `into` must have the shape of the result.
    """
    if header is None and data.startswith((JPEG_MAGIC, PNG_MAGIC)):
        header = read_header(data)
    # simplejpeg has a formula of its own for CMYK.
    if header and header.jpeg_channels in (1, 3) and (simplejpeg := _simplejpeg()) is not None:
        height, width = (-(-side // reduction) for side in header.size)
        try:
            pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
                tidied(data, header), min_height=height, min_width=width, buffer=into
            )
            return pixels
        except ValueError as error:
            if _DAMAGE.match(str(error)) or skips_a_restart(data):
                raise _refusal(data, error) from None
            # Otherwise the file is merely unusual, or Pillow will refuse it too.
    with _opened(data) as image:
        _refuse_wide(data, _WIDE_MODES.get(image.mode[:2], 8))
        image.draft("RGB", (max(1, image.width // reduction), max(1, image.height // reduction)))
        image.info.pop("transparency", None)  # RGB drops it, and Pillow would warn of that
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if into is None:
        return pixels
    into[...] = pixels
    return into


def tidied(data: bytes, header: ImageHeader) -> bytes:
    """A JPEG without stray bytes in its header. A strict decoder would stop at those."""
    if len(header.tidy) == len(header.stored) or not data.startswith(header.stored):
        return data
    tidy = type(data)(header.tidy + data[len(header.stored) :])
    if isinstance(data, FileBytes):
        vars(tidy).update(vars(data))
    return tidy


def load_image(data: bytes | memoryview) -> Any:
    """A Pillow image in its own mode, for depth and for alpha."""
    with _opened(data) as image:
        image.load()
    return image


@contextmanager
def _opened(data: bytes | memoryview) -> Iterator[Any]:
    library = pillow()
    try:
        image = library.open(io.BytesIO(data))
        if image.format in _NOT_IMAGES:
            raise library.UnidentifiedImageError
        _refuse_large(data, image.height, image.width)
        yield image
    except (StoreError, MemoryError):
        raise
    except library.UnidentifiedImageError:
        cause = f"it starts with {bytes(data[:8])!r}, and is damaged or no image"
        raise _refusal(data, cause if any(data) else "it is empty") from None
    except Exception as error:  # each of Pillow's plugins fails in its own way
        raise _refusal(data, error) from error


def _refuse_large(data: bytes | memoryview, height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        cause = f"its header says {height}x{width}; the limit is {MOST_PIXELS:,} pixels"
        raise _refusal(data, cause)


def _refuse_wide(data: bytes, bits: int) -> None:
    if bits > 8:  # `convert("RGB")` would clip nearly every value to white
        raise _refusal(
            data,
            f"it has {bits} bits a channel, and only 8 are decoded; store it as an array, and set "
            "max_value",
        )


def _refusal(data: bytes | memoryview, reason: object) -> StoreError:
    return StoreError(f"{data.path}: {reason}" if isinstance(data, FileBytes) else str(reason))


@cache
def _simplejpeg() -> Any:
    try:
        import simplejpeg
    except ImportError:
        return None
    return simplejpeg
