"""One column from start to end, for work that needs rows and no samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpipe.datasets.fields import Column, Field
from fastpipe.engine.budget import least_memory, plan_budget
from fastpipe.engine.reader import DEFAULT_REQUESTS, Engine, default_threads
from fastpipe.plan.samples import SampleIndex
from fastpipe.plan.schedule import Span
from fastpipe.plan.windows import Window

_BATCH_BYTES = 2 * 2**20
_MOST_BATCH_ROWS = 2**16
_MEMORY = 128 * 2**20


def read_rows(column: Column, index: SampleIndex) -> Iterator[NDArray[Any]]:
    """The numeric column's rows in order, a few MiB at a time."""
    fields = [Field(column.name, "value", Window(), column)]
    step = max(1, min(_BATCH_BYTES // column.row_bytes, _MOST_BATCH_ROWS))
    memory = _MEMORY + 2 * least_memory(fields, index)
    budget = plan_budget(fields, index, memory, step, "sequential")
    parts = (np.arange(at, min(at + step, len(index))) for at in range(0, len(index), step))
    spans = (Span(rows.astype(np.int64), [0, len(rows)]) for rows in parts)
    engine = Engine(fields, index, budget, default_threads(), DEFAULT_REQUESTS)
    return engine.open(spans, None, lambda values: values[0].numpy())
