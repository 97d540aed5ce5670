"""The layout of a shard: inner chunks, and an index of where each one lies."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.errors import StoreError
from fastpipe.formats.zarr.metadata import Document, Named, parse_codecs, parse_shape
from fastpipe.stores import limits
from fastpipe.stores.failures import brief

ABSENT = 2**64 - 1


class ShardLayout(NamedTuple):
    chunk_shape: tuple[int, ...]
    grid: tuple[int, ...]
    codecs: tuple[Named, ...]
    index_codecs: tuple[Named, ...]
    index_is_last: bool


def parse_layout(configuration: Document, shape: tuple[int, ...]) -> ShardLayout:
    inner = parse_shape(configuration.get("chunk_shape"), "a shard's chunk_shape", 1, len(shape))
    if any(whole % part for whole, part in zip(shape, inner, strict=True)):
        raise StoreError(f"inner chunks of {inner} do not divide a shard of {shape}")
    grid = tuple(whole // part for whole, part in zip(shape, inner, strict=True))
    if math.prod(grid) > limits.CHUNKS_PER_SHARD:
        raise StoreError(
            f"a shard holds {math.prod(grid):,} chunks; the limit is {limits.CHUNKS_PER_SHARD:,}"
        )
    location = configuration.get("index_location", "end")
    if location not in ("start", "end"):
        raise StoreError(f'index_location should be "start" or "end", not {brief(location)}')
    return ShardLayout(
        inner,
        grid,
        parse_codecs(configuration.get("codecs"), "a shard's codecs"),
        parse_codecs(configuration.get("index_codecs"), "index_codecs"),
        location == "end",
    )


def check_index(
    index: NDArray[Any], layout: ShardLayout, index_bytes: int, size: int | None
) -> None:
    """Every chunk must lie in the data of a shard of `size` bytes, where that is known."""
    first, end = 0, 2**62 if size is None else size
    if layout.index_is_last:
        end -= index_bytes
    else:
        first = index_bytes
    entries = index.reshape(-1, 2)
    entries = entries[(entries != np.uint64(ABSENT)).any(axis=1)]
    if not len(entries):
        return
    starts, lengths = entries[np.argsort(entries[:, 0])].T
    ends = starts + lengths
    if int(entries.max()) > end or int(starts[0]) < first or int(ends.max()) > end:
        raise StoreError("it places a chunk outside the shard's data")
    # With no checksum, overlap is the only sign left of a changed offset.
    if not any(codec.name == "crc32c" for codec in layout.index_codecs):
        coincide = (starts[1:] == starts[:-1]) & (ends[1:] == ends[:-1])
        if ((starts[1:] < ends[:-1]) & ~coincide).any():
            raise StoreError("it places one chunk on top of another")
