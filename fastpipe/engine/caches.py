"""All of a loader's caches, and the admission of one piece to them."""

from collections.abc import Sequence
from typing import NamedTuple

from fastpipe.datasets.fields import Field
from fastpipe.engine.budget import Budget
from fastpipe.engine.gather import Gatherer
from fastpipe.engine.loads import Job
from fastpipe.engine.paged import PagedCache, Pressure
from fastpipe.engine.pieces import Piece
from fastpipe.engine.whole import WholeCache
from fastpipe.plan import Integers


class Admission(NamedTuple):
    rows: list[Integers]  # by cache: where the piece's rows will lie once its jobs are done
    jobs: list[Job]
    fresh: list[tuple[WholeCache | PagedCache, Integers]]  # the bands that those jobs load


class Caches:
    def __init__(self, fields: Sequence[Field], budget: Budget) -> None:
        self._whole = [WholeCache(group) for group in budget.whole]
        self._paged = [PagedCache(g, pages, budget.evict_newest) for g, pages in budget.streamed]
        caches: list[WholeCache | PagedCache] = [*self._whole, *self._paged]
        self.gather = Gatherer(fields, [(cache.group, cache.arenas) for cache in caches])

    @property
    def hold_everything(self) -> bool:
        return not self._paged and all(cache.is_complete for cache in self._whole)

    def admit(self, piece: Piece, pressure: Pressure) -> Admission | None:
        """None if the piece cannot fit yet; then nothing has been admitted."""
        located, part = piece.located, slice(piece.start, piece.stop)
        rooms = []
        for paged in self._paged:
            bands, places = located.bands(paged.group)
            bands = bands[part].ravel()
            room = paged.make_room(bands, pressure)
            if room is None:
                return None
            rooms.append((paged, bands, places[part], *room))
        admission = Admission([], [], [])
        for whole in self._whole:
            if not whole.is_complete:
                fresh, jobs = whole.admit(located.bands(whole.group)[0][part].ravel())
                if jobs:
                    admission.jobs.extend(jobs)
                    admission.fresh.append((whole, fresh))
            admission.rows.append(whole.arena_rows(located.rows(whole.group)[part]))
        for paged, bands, places, entries, fresh in rooms:
            if len(fresh):
                admission.jobs.extend(paged.admit(bands, entries, fresh, pressure.now))
                admission.fresh.append((paged, fresh))
            admission.rows.append(paged.arena_rows(entries.reshape(places.shape), places))
        return admission
