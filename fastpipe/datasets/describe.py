"""A dataset in a few lines, for its repr."""

from collections.abc import Sequence

from fastpipe.datasets.fields import Field
from fastpipe.datasets.table import Table
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.sizes import format_size


def describe(table: Table, fields: Sequence[Field], index: SampleIndex) -> str:
    """Reads no chunk."""
    rows = int((index.episodes.ends - index.episodes.starts).sum())
    more = f" and {len(table.sources) - 1:,} more" if len(table.sources) > 1 else ""
    lines = [
        f"ZarrDataset({table.sources[0].name}{more}: {len(index):,} samples, "
        f"{len(index.counts):,} episode(s), {rows:,} rows)"
    ]
    width = max(len(field.name) for field in fields)
    for field in fields:
        time = () if field.window.offsets is None else (len(field.window.offsets),)
        column = field.column
        if column is None:
            text = f"{'bool' if field.kind == 'mask' else 'int64'} {time}"
        elif column.dtype.kind == "O":
            text = f"strings {time + column.row_shape}, {column.grid.longest_band} row(s) a chunk"
        else:
            text = (
                f"{column.dtype} {time + column.row_shape}, {column.grid.longest_band} row(s) a "
                f"chunk, {format_size(rows * column.row_bytes)} decoded"
            )
        lines.append(f"  {field.name:<{width}}  {text}")
    return "\n".join(lines)
