"""What the planner asks of the threads: one `Request` for each batch, or for a few."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastpipe.engine.cache import Cache
from fastpipe.engine.located import Batches
from fastpipe.formats.abilities import Fetchable
from fastpipe.formats.reading import Load
from fastpipe.plan import Integers


class Job(NamedTuple):
    """Loads that one thread carries out in one go. Those of a remote job are fetched first."""

    loads: list[Load]
    size: int  # in decoded bytes
    remote: Fetchable | None = None


class FieldRows(NamedTuple):
    """Where one field's values lie, for all the samples that were planned together."""

    arena: NDArray[Any]
    rows: Integers  # of the arena, shaped (samples, [time])
    runs: list[Integers] | None = None  # by piece: what to read in place of each LEFT_ROW, if any


class Piece(NamedTuple):
    """Some samples of one batch, which one thread gathers."""

    number: int  # among all that were planned together
    batch: int  # in its request
    planned: slice  # its samples, among all that were planned together
    within: slice  # the same, in its batch


@dataclass(slots=True, eq=False)
class Request:
    """Consecutive batches on their way, in two stages.

    First its `jobs` decode the bands that it is the first to need, into slots set aside for them.
    They may run long before its turn. Once they, and the jobs of all earlier requests, are done,
    it is ready. Then, shortly before its turn, its values are gathered: from the caches, and for
    rows that no cache holds, from the source.

    Its slots may be in use until `free_at`. It goes to the threads only once the batches before
    that time have been collected, so no job ever waits for another.
    """

    batches: Batches
    fields: list[FieldRows]
    pieces: list[Piece]
    jobs: list[Job]
    runs: list[tuple[Cache, Integers]]  # what its jobs read into each cache
    shares: int  # how many threads divide the pieces; 0 leaves it to the consumer
    free_at: int = 0

    # Set as the work proceeds.
    number: int = 0  # of its first batch
    tasks_left: int = 0
    is_done: bool = False  # the threads have nothing more to do for it
    outs: list[list[NDArray[Any]]] = field(default_factory=list)  # by field, and then by batch
    values: list[list[Any]] = field(default_factory=list)  # likewise
    error: BaseException | None = None
