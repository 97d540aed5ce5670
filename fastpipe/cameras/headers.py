"""The size of a JPEG or PNG image, read without decoding it and without an image library."""

import struct

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
MOST_PIXELS = 2**26  # a damaged header must not ask for gigabytes

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_JPEG_END = b"\xff\xd9"
_PNG_END = b"IEND"


def read_header(data: bytes) -> tuple[tuple[int, int], bytes]:
    """(height, width), and the leading bytes that settle it. Raises ValueError with the reason."""
    if not data.startswith((JPEG_MAGIC, PNG_MAGIC)):
        raise ValueError(f"it starts with {data[:8]!r}, which is neither JPEG nor PNG")
    try:
        read = _jpeg_header if data.startswith(JPEG_MAGIC) else _png_header
        height, width, bits, end = read(data)
    except struct.error:
        raise ValueError("it ends inside its header") from None
    if not 0 < height * width <= MOST_PIXELS:
        raise ValueError(f"its header says {height}x{width}; the limit is {MOST_PIXELS:,} pixels")
    if bits > 8:
        raise ValueError(
            f"it has {bits} bits a channel, and only 8 are decoded; store it as an array, "
            "and set max_value"
        )
    return (height, width), data[:end]


def lacks_its_end(data: bytes, header: bytes) -> bool:
    """Whether an image is cut short. A decoder might take the zeros that pad it for pixels."""
    return data.rfind(_JPEG_END if header.startswith(JPEG_MAGIC) else _PNG_END, len(header)) < 0


def _png_header(data: bytes) -> tuple[int, int, int, int]:
    width, height, bits = struct.unpack_from(">IIB", data, 16)
    return height, width, bits, 25


def _jpeg_header(data: bytes) -> tuple[int, int, int, int]:
    at = 2
    while (at := data.find(b"\xff", at)) >= 0:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker in _FRAME_MARKERS:
            bits, height, width = struct.unpack_from(">BHH", data, at + 4)
            return height, width, bits, at + 9
        if marker == _START_OF_SCAN:
            break
        at += 1 if marker == 0xFF else 2 + length  # 0xFF may be repeated as filler
    raise ValueError("its header gives no size")
