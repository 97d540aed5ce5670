"""Zstandard. numcodecs leaves old data after a short frame, so sizes are read here first."""

from collections.abc import Iterator
from typing import NamedTuple

from numcodecs import zstd

from fastpipe.errors import StoreError
from fastpipe.formats.codecs.step import Size

_MAGIC = b"\x28\xb5\x2f\xfd"
_HAS_CHECKSUM = 0x04
_MOST_BLOCK_BYTES = 2**17


class _Frame(NamedTuple):
    data: memoryview
    declared: int | None  # streaming writers leave the size out
    most: int


def decode(data: memoryview, size: Size, out: memoryview | None) -> memoryview:
    if size.is_exact and _header(data)[0] == size.most:
        out = size.buffer(size.most, out)
        zstd.decompress(data, out)
        return out
    frames = list(_frames(data))
    if size.is_exact and len(frames) == 1 and frames[0].declared is None:
        return decode(_with_size(frames[0].data, size.most), size, out)
    # A writer that flushes often makes many small blocks, so the bound is a loose one.
    most = sum(frame.most for frame in frames)
    if most > 2 * size.most + 2**26:
        raise StoreError(f"it is too long: it inflates past {size.most:,} bytes")
    parts = [zstd.decompress(frame.data) for frame in frames if frame.most]
    return memoryview(b"".join(parts))


def _header(data: memoryview) -> tuple[int | None, int]:
    """The declared size of the frame that starts `data`, and the length of its header."""
    if len(data) < 6 or data[:4] != _MAGIC:
        return None, 0
    flags = data[4]
    single = flags >> 5 & 1
    start = 6 - single + (0, 1, 2, 4)[flags & 3]
    width = (single, 2, 4, 8)[flags >> 6]
    if not width:
        return None, start
    declared = int.from_bytes(data[start : start + width], "little")
    return declared + 256 if width == 2 else declared, start + width


def _frames(data: memoryview) -> Iterator[_Frame]:
    while len(data):
        if int.from_bytes(data[:4], "little") >> 4 == 0x184D2A5:  # a frame meant to be skipped
            declared, most, end = None, 0, 8 + int.from_bytes(data[4:8], "little")
        else:
            declared, end = _header(data)
            if not end:
                raise StoreError("it is truncated, or is not zstd data")
            most, end = _walk_blocks(data, end)
        if end > len(data):
            raise StoreError("it is truncated: a zstd frame runs past its end")
        if most:
            yield _Frame(data[:end], declared, most if declared is None else declared)
        data = data[end:]


def _walk_blocks(data: memoryview, position: int) -> tuple[int, int]:
    """The most that a frame's blocks can hold, and where the frame ends."""
    most, is_last = 0, 0
    while not is_last and position <= len(data):
        header = int.from_bytes(data[position : position + 3], "little")
        is_last, kind, length = header & 1, header >> 1 & 3, header >> 3
        most += _MOST_BLOCK_BYTES if kind == 2 else length
        position += 3 + (1 if kind == 1 else length)
    return most, position + (4 if data[4] & _HAS_CHECKSUM else 0)


def _with_size(frame: memoryview, size: int) -> memoryview:
    """The frame with `size` written into its header, so that zstd holds it to exactly that."""
    end = _header(frame)[1]
    parts = (frame[:4], bytes([frame[4] | 0xC0]), frame[5:end], size.to_bytes(8, "little"))
    return memoryview(b"".join((*parts, frame[end:])))
