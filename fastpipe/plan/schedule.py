"""One rank's batches for the rest of an epoch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.chunks import ChunkOrder
from fastpipe.plan.dealt import DealtOrder, is_dealt
from fastpipe.plan.exact import ExactOrder, Share
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.recipe import Population, Recipe

# Planning costs mostly per call, so it is done for many batches at once.
SPAN_SAMPLES = 8192


class Span(NamedTuple):
    """Some consecutive batches. Batch i is `samples[cuts[i] : cuts[i + 1]]`."""

    samples: Integers
    cuts: list[int]


class Progress(NamedTuple):
    """A place in an epoch. It is the same on every rank."""

    epoch: int
    batches: int = 0
    # For each world size that the epoch has run on: that size, and the samples that each rank took.
    taken: tuple[tuple[int, int], ...] = ()
    recipe: Recipe | None = None  # None leaves it to the loader
    digest: tuple[int, int] | None = None  # under a user's sampler: a rank, and its draws' CRC
    sampler_epoch: int | None = None  # and the epoch that it was set to
    sampler_draws: dict[str, object] | None = None  # and its generators as the epoch began

    @property
    def order_epoch(self) -> int:
        """A DistributedSampler's own epoch chooses the order, as it does in torch."""
        return self.epoch if self.sampler_epoch is None else self.sampler_epoch


def samples_per_rank(
    size: int,
    world_size: int,
    batch_size: int,
    drop_last: bool,
    pad_ranks: bool = True,
    *,
    even: bool = True,
    rank: int = 0,
) -> int:
    """Ranks are evened out by repeating samples, or by dropping them if any may be dropped.

    With `even=False` each keeps its own share, and `drop_last` drops its own short batch.
    """
    if not even:
        share = (rank + 1) * size // world_size - rank * size // world_size
    else:
        share = -(-size // world_size) if pad_ranks and not drop_last else size // world_size
    return share - share % batch_size if drop_last else share


def current_order(population: Population, recipe: Recipe, seed: int, epoch: int) -> ExactOrder:
    kind = ChunkOrder if recipe.kind == "chunks" else ExactOrder
    return (DealtOrder if is_dealt(population, recipe) else kind)(population, recipe, seed, epoch)


class Schedule:
    """Ranks take equal, contiguous shares of an order's places.

    When the world size changes, what all the old ranks had left is shared out afresh.

    A `gathered` recipe is for a framework that joins the ranks' results in rank order. The repeats
    that even the ranks out then come last of all, and a sequential order is dealt batch by batch.
    """

    def __init__(
        self,
        population: Population,
        recipe: Recipe,
        start: Progress,
        *,
        seed: int,
        rank: int,
        world_size: int,
        batch_size: int,
        drop_last: bool,
        pad_ranks: bool = True,
        even: bool = True,
        order_of: Callable[[Population, Recipe, int, int], ExactOrder] = current_order,
    ) -> None:
        self.recipe = recipe = start.recipe or recipe
        if not start.taken:
            self.recipe = recipe._replace(shares=world_size * recipe.workers)
            if start.batches:  # skipped, and not taken from a state
                start = start._replace(taken=((world_size, start.batches * batch_size),))
        self._order = order_of(population, self.recipe, seed, start.order_epoch)
        self._planned: Span | None = None
        self.start, self._world_size, self._batch_size = start, world_size, batch_size
        self._earlier, self._begin = start.taken, 0
        if start.taken and start.taken[-1][0] == world_size:
            self._earlier, self._begin = start.taken[:-1], start.taken[-1][1]
        places = self._order.places()
        sizes = [*(ranks for ranks, _ in self._earlier), world_size]
        for (ranks, taken), next_size in zip(self._earlier, sizes[1:], strict=True):
            shares = (self._share_of(places, old_rank, ranks) for old_rank in range(ranks))
            left = Intervals.join([share.left_after(taken) for share, _ in shares])
            places = self._order.go_on_with(left, next_size)
        self._share, own = self._share_of(places, rank, world_size)
        unread = max(0, len(places) - self._begin * world_size)
        self._end, self._end_of_epoch = (
            self._begin
            + samples_per_rank(
                unread, world_size, batch_size, drop_last, pad_ranks, even=even, rank=number
            )
            for number in (rank, world_size - 1)  # no share is longer than the last
        )
        # From `_tail_begin` on, a rank that is evened out takes `_tail` in place of its share.
        self._tail_begin, self._tail, self.remainder = self._end, np.zeros(0, np.int64), 0
        if self.recipe.gathered and even and self._end * world_size > len(places) and unread:
            self._tail_begin = self._end - 1 - (self._end - 1 - self._begin) % batch_size
            shares = (self._share_of(places, number, world_size) for number in range(world_size))
            last = np.concatenate([share.take(self._tail_begin, own) for share, own in shares])
            self._tail = np.resize(last, (world_size, self._end - self._tail_begin))[rank]
            self.remainder = len(last)
        elif self._end > own and unread:  # it repeats one last, where no resume can inherit it
            first = np.array([rank * len(places) // world_size], np.int64)
            self._tail_begin, self._tail = own, places.locate(first)[0]

    def spans(self) -> Iterator[Span]:
        if self._planned is not None:
            return iter((self._planned,))
        return (Span(self._order.samples(places), cuts) for places, cuts in self.places())

    def with_samples(self, start: Progress, span: Span) -> "Schedule":
        """The schedule of another whole epoch, which differs only in its samples."""
        other = object.__new__(Schedule)
        vars(other).update(vars(self), start=start, _planned=span)
        return other

    def places(self) -> Iterator[tuple[Integers, list[int]]]:
        step = self._batch_size * -(-SPAN_SAMPLES // self._batch_size)
        for begin in range(self._begin, self._end, step):
            end = min(begin + step, self._end)
            parts = [self._tail] if end == self._end else []
            if begin < self._tail_begin:
                parts.insert(0, self._share.take(begin, min(end, self._tail_begin)))
            cuts = [*range(0, end - begin, self._batch_size), end - begin]
            yield np.concatenate(parts), cuts

    def is_last(self, batches: int) -> bool:
        """Whether this rank has nothing left once this pass has delivered so many batches."""
        return self._begin + batches * self._batch_size >= self._end

    def progress_after(self, batches: int) -> Progress:
        """Where the epoch stands once this pass has delivered so many batches.

        It is not over while another rank has a batch left, so that any rank's state serves all.
        """
        taken = self._begin + batches * self._batch_size
        if taken >= self._end_of_epoch:
            return Progress(self.start.epoch + 1)
        so_far = (*self._earlier, (self._world_size, taken))
        done = self.start.batches + batches
        return self.start._replace(batches=done, taken=so_far, recipe=self.recipe)

    def _share_of(self, places: Intervals, rank: int, world_size: int) -> tuple[Share, int]:
        """And its length."""
        batch = self.recipe.gathered if self.recipe.kind == "sequential" else 0
        dealt = len(places) - len(places) % (batch * world_size) if batch else 0
        begin, end = (dealt + n * (len(places) - dealt) // world_size for n in (rank, rank + 1))
        begins = np.arange(rank * batch, dealt, batch * world_size or 1)
        share = places.cut(np.append(begins, begin), np.append(begins + batch, end))
        return self._order.share(share, derive_key(self._order.key, rank)), len(share)
