"""Decides, from what the first batches read, whether a DataLoader reads samples ahead.

The order never depends on it, and neither do the random numbers of worker processes. Without
them, a dataset draws from the user's generators as it is read, so the default memory cannot grow.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fastpipe.engine.advice import DRAW_AHEAD, MANY_DECODINGS
from fastpipe.errors import warn
from fastpipe.formats.cache import CACHE
from fastpipe.formats.decoded_dir import DecodedDir
from fastpipe.loaders.per_sample.batches import BatchMaker, Outcome
from fastpipe.loaders.per_sample.probe import Footprint
from fastpipe.loaders.per_sample.read_ahead import Plan, plan_sweeps
from fastpipe.loaders.per_sample.sample_buffer import SampleBuffer, room_to_share
from fastpipe.loaders.per_sample.tasks import PassTasks
from fastpipe.support.sizes import format_size
from fastpipe.support.spare_memory import DEFAULT_MEMORY, SpareMemory

_ROUNDS_WATCHED = 4  # of the workers. Later, only a full cache is reason to look again.


class Strategy:
    """One for a loader, so that later passes begin as the first one ended."""

    def __init__(
        self,
        memory: int | None,
        workers: int,
        in_processes: bool,
        prefetch: int,
        batch_size: int,
        size: int,
    ) -> None:
        self.memory, self._may_grow = memory or DEFAULT_MEMORY, memory is None and in_processes
        self.workers, self._in_processes = workers, in_processes
        self._prefetch, self._batch_size, self._size = prefetch, batch_size, size
        self._is_decided = self._has_warned = False
        self._sweeps: Plan | None = None
        self._decodings = 0.0  # of each chunk, so far in the latest pass
        self._idle_buffer: SampleBuffer | None = None

    def describe(self) -> str:
        """The end of the loader's repr. Nothing is known until it has read some batches."""
        if not self._decodings:
            return ""
        return f", each chunk decoded about {self._decodings:.1f} time(s) an epoch"

    @contextmanager
    def steering(
        self,
        tasks: PassTasks,
        maker: BatchMaker | None,
        disk: DecodedDir | None,
        may_sweep: bool,
        turns: Plan | None,
    ) -> Iterator[Callable[[Outcome], None]]:
        """For one pass. `maker` is that of this process, if it reads. Gives a function to call
        with each task's outcome.
        """
        buffer: SampleBuffer | None = None
        count, has_used_disk = 0, False

        def read_ahead(plan: Plan) -> None:
            nonlocal buffer
            buffer, self._idle_buffer = self._idle_buffer, None
            if buffer is None or (buffer.slots, buffer.slot_bytes) != (plan.slots, plan.slot_bytes):
                buffer = SampleBuffer(plan.slots, plan.slot_bytes, self._in_processes)
            tasks.read_ahead(plan, buffer)
            if maker is not None:
                maker.buffer = buffer
                limit.close()
                limit.enter_context(CACHE.limited_to(plan.cache_bytes, disk))
                CACHE.shrink()

        def observe(outcome: Outcome) -> None:
            nonlocal count, has_used_disk
            tasks.note_finished()
            count, has_used_disk = count + 1, has_used_disk or outcome.has_used_disk
            if may_sweep and not self._is_decided:
                tasks.is_watched = outcome.is_cache_full or count < _ROUNDS_WATCHED * self.workers
                if outcome.footprint and self._is_short_of_memory(outcome, outcome.footprint):
                    self._is_decided, tasks.is_watched = True, False
                    if tasks.jumps() and (plan := self._plan_sweeps(outcome.footprint)):
                        read_ahead(plan)
            elif buffer is None or outcome.is_ahead:
                self._note_decodings(outcome.decodings, tasks.is_foreseen)

        with ExitStack() as limit:
            if maker is not None:
                limit.enter_context(CACHE.limited_to(self.memory, disk))
                CACHE.count_afresh()
            tasks.is_watched = may_sweep and not self._is_decided
            if plan := turns or (self._sweeps if may_sweep else None):
                read_ahead(plan)
            yield observe
        self._idle_buffer = buffer  # only after a whole pass is it certain that nobody writes to it
        if disk is not None and not has_used_disk and not disk.is_full:
            self._warn(
                "decoded_dir has no effect on this dataset. It keeps only local, compressed arrays "
                "of numbers, that are read through fastpipe.open_arrays or a ChunkDataset."
            )

    def _is_short_of_memory(self, outcome: Outcome, seen: Footprint) -> bool:
        cache = self.memory // (self.workers if self._in_processes else 1)
        return outcome.is_cache_full or (seen.array_bytes > cache and not outcome.has_used_disk)

    def _plan_sweeps(self, seen: Footprint) -> Plan | None:
        memory = self.memory
        if self._may_grow and (wanted := self._size * seen.slot_bytes - memory) > 0:
            self._claim = SpareMemory(wanted)
            memory += self._claim.nbytes
        room = room_to_share(memory) if self._in_processes else memory
        settings = self.workers, self._prefetch, self._batch_size, self._size
        self._sweeps = plan_sweeps(seen, memory, room, *settings)
        return self._sweeps

    def _note_decodings(self, decodings: float, is_foreseen: bool) -> None:
        self._decodings, drawing = decodings, "" if is_foreseen else f"{DRAW_AHEAD}; "
        if decodings > MANY_DECODINGS:
            self._warn(
                f"In {format_size(self.memory)} of memory, each chunk has been decoded "
                f"{decodings:.0f} times so far in this epoch. To be faster: {drawing}a larger "
                "memory= costs only RAM; decoded_dir= decodes each once, onto a local disk; "
                'shuffle="chunks" costs nothing but mixes less, which can lose accuracy. All but '
                "decoded_dir need neighbouring samples to read neighbouring rows."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)
