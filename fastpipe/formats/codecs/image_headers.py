"""The size of a JPEG or PNG image, read without decoding it and without an image library."""

import re
import struct
from typing import NamedTuple

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_WITHOUT_A_SEGMENT = frozenset([0x00, 0x01, 0xFF, *range(0xD0, 0xD9)])  # 0xFF is filler
_RESTART_SCAN_OR_END = re.compile(rb"\xff([\xd0-\xd7\xd9\xda])")
_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND"


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # height and width
    stored: bytes  # a JPEG's or PNG's bytes up to the end of its header; empty for other formats
    tidy: bytes  # the same, less any stray bytes between a JPEG's segments
    jpeg_channels: int = 0  # 0 unless it is a JPEG
    bits: int = 8  # of a channel, as Pillow would decode it


def parse_header(data: bytes) -> ImageHeader:
    """Of a JPEG or PNG. Raises ValueError with the reason."""
    try:
        return _jpeg_header(data) if data.startswith(JPEG_MAGIC) else _png_header(data)
    except struct.error:
        raise ValueError("it ends inside its header") from None


def lacks_its_end(data: bytes, header: bytes) -> bool:
    """Whether an image is cut short. A decoder might take the zeros that pad it for pixels."""
    return data.rfind(_JPEG_END if header.startswith(JPEG_MAGIC) else _PNG_END, len(header)) < 0


def skips_a_restart(jpeg: bytes) -> bool:
    """Whether part of the scan is lost: its restart markers should cycle from RST0 to RST7."""
    expected = 0
    for (marker,) in _RESTART_SCAN_OR_END.findall(jpeg, len(parse_header(jpeg).stored)):
        if marker == _JPEG_END[1]:
            break
        if marker not in (_START_OF_SCAN, 0xD0 + expected % 8):
            return True
        expected = 0 if marker == _START_OF_SCAN else expected + 1
    return False


def _png_header(data: bytes) -> ImageHeader:
    width, height, bits, colours = struct.unpack_from(">IIBB", data, 16)
    # Pillow scales 16-bit colour down, but not 16-bit grey.
    return ImageHeader((height, width), data[:26], data[:26], 0, 8 if colours else bits)


def _jpeg_header(data: bytes) -> ImageHeader:
    at, segments = 2, [data[:2]]
    frame = None
    while (at := data.find(b"\xff", at)) >= 0:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker in _WITHOUT_A_SEGMENT:
            at += 1
            continue
        if marker in _FRAME_MARKERS:
            frame = struct.unpack_from(">BHHB", data, at + 4)
        segments.append(data[at : at + 2 + length])
        at += 2 + length
        if marker == _START_OF_SCAN:
            if frame is None:
                raise ValueError("its header gives no size")
            bits, height, width, channels = frame
            return ImageHeader((height, width), data[:at], b"".join(segments), channels, bits)
    raise ValueError("it ends inside its header")
