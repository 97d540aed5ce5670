"""Advice on how data is stored, for `fastpipe inspect`."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator

from fastpipe.datasets.fields import Column
from fastpipe.formats import Source
from fastpipe.formats.contiguous import ContiguousArray
from fastpipe.formats.survey import Cost

_SLOW_BYTES_PER_SECOND = 300e6
_SLOW_ROW_SECONDS = 100e-6
_TINY_BAND_BYTES = 4096
_MANY = 1000


def advice_on_column(column: Column, cost: Cost | None) -> Iterator[str]:
    array, name = column.arrays[0], column.name or "The array"
    remedy = "fastpipe.to_zarr would write a copy that reads faster."
    if cost is None:
        return
    seconds = cost.decode_seconds
    if seconds > max(_SLOW_ROW_SECONDS, cost.decoded_bytes / _SLOW_BYTES_PER_SECOND):
        yield (
            f"{name} is slow to decode: {1 / seconds:,.0f} rows a second on one core. Data that "
            f"fits `memory` pays that once, and so does decoded_dir=; or {remedy}"
        )
    is_tiny = array.band_rows * cost.decoded_bytes < _TINY_BAND_BYTES
    has_chunks = not isinstance(array, ContiguousArray) and array.band_edges is None
    if has_chunks and is_tiny and column.grid.band_count > _MANY:
        yield f"{name} has {column.grid.band_count:,} tiny chunks, each a read of its own. {remedy}"
    across = math.prod(
        -(-n // max(1, c)) for n, c in zip(array.shape[1:], array.chunk_shape[1:], strict=True)
    )
    if has_chunks and across > 1:
        yield f"{name} spreads each row over {across:,} chunks, which costs an extra copy. {remedy}"


def advice_on_groups(source: Source, paths: list[str]) -> list[str]:
    groups = {path.rpartition("/")[0] for path in paths}
    patterns = Counter(re.sub(r"\d+$", "*", group) for group in groups if group[-1:].isdigit())
    return [
        "If each numbered group is an episode, open them as "
        f"{json.dumps(f'{source.name}/{pattern}', ensure_ascii=False)}."
        for pattern, count in patterns.most_common(1)
        if count > 1
    ]
