"""A dataset in a few lines, for its repr."""

from collections.abc import Mapping

from fastpipe.batches.nested import Path
from fastpipe.datasets.fields import Field
from fastpipe.datasets.table import Table
from fastpipe.plan.samples import SampleIndex
from fastpipe.support.sizes import format_size


def describe(title: str, table: Table, fields: Mapping[Path, Field], index: SampleIndex) -> str:
    """Reads no chunk."""
    rows = index.episodes.row_count
    more = f" and {len(table.sources) - 1:,} more" if len(table.sources) > 1 else ""
    lines = [
        f"{title}({table.sources[0].name}{more}: {len(index):,} samples, "
        f"{len(index.counts):,} episode(s), {rows:,} rows)"
    ]
    # The names by which `windows`, `stats` and Normalize know the values.
    names = [
        "/".join([*(key for key in place[:-1] if isinstance(key, str)), field.name])
        for place, field in fields.items()
    ]
    width = max(map(len, names))
    for name, field in zip(names, fields.values(), strict=True):
        time = () if field.window.offsets is None else (len(field.window.offsets),)
        column = field.column
        if field.by_episode is not None:
            values = field.by_episode.values
            kind = "strings" if values.dtype.kind in "OSU" else values.dtype
            text = f"{kind} {values.shape[1:]}, one for each episode"
        elif column is None:
            text = f"{'bool' if field.kind == 'mask' else 'int64'} {time}"
        elif column.dtype.kind == "O":
            text = f"strings {time + column.row_shape}, {column.grid.longest_band} row(s) a chunk"
        else:
            text = (
                f"{'float32' if field.as_fraction else column.dtype} {time + column.row_shape}, "
                f"{column.grid.longest_band} row(s) a chunk, "
                f"{format_size(rows * column.row_bytes)} decoded"
            )
        lines.append(f"  {name:<{width}}  {text}")
    if table.left_out:
        lines.append(f"  Left out, having no row for each frame: {', '.join(table.left_out):.200}")
    return "\n".join(lines)
