"""One rank's batches for the rest of an epoch."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.chunks import Deck
from fastpipe.plan.hashing import derive_key
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.lanes import Holds, Lanes
from fastpipe.plan.recipe import Population, Recipe
from fastpipe.plan.turns import Turns

# Planning costs mostly per call, so it is done for many batches at once.
SPAN_SAMPLES = 8192


class Span(NamedTuple):
    """Some consecutive batches. Batch i is `samples[cuts[i] : cuts[i + 1]]`."""

    samples: Integers
    cuts: list[int]
    holds: Holds | None = None


class Progress(NamedTuple):
    """A place in an epoch. It is the same on every rank."""

    epoch: int
    batches: int = 0
    # (world size, samples taken by each rank) for every stretch run on one world size.
    legs: tuple[tuple[int, int], ...] = ()
    recipe: Recipe | None = None
    digest: tuple[int, int] | None = None  # under a user's sampler: a rank, and its draws' CRC
    sampler_epoch: int | None = None  # and the epoch that it was set to
    sampler_draws: dict[str, object] | None = None  # and its generators as the epoch began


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


class Schedule:
    """Ranks take equal, contiguous shares of the deck, and so read different chunks.

    A share too short to mix whole blocks gets parts of more of them, and pays in decoding. When the
    world size changes, what all the old ranks had left is shared out afresh.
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
    ) -> None:
        self._recipe = recipe = start.recipe or recipe._replace(shares=world_size * recipe.workers)
        # A DistributedSampler's own epoch chooses the order, as it does in torch.
        epoch = start.epoch if start.sampler_epoch is None else start.sampler_epoch
        self._deck = Deck(population, recipe, seed, epoch)
        self._start, self._world_size, self._batch_size = start, world_size, batch_size
        self._old_legs, self._begin = start.legs, 0
        if start.legs and start.legs[-1][0] == world_size:
            self._old_legs, self._begin = start.legs[:-1], start.legs[-1][1]
        cards = self._deck.cards()
        for ranks, taken in self._old_legs:
            shares = (self._share(cards, old_rank, ranks) for old_rank in range(ranks))
            cards = Intervals.join([lanes.left_after(taken) for lanes, _ in shares])
        self._lanes, self._own = self._share(cards, rank, world_size)
        unread = max(0, len(cards) - self._begin * world_size)
        self._end, self._end_of_epoch = (
            self._begin
            + samples_per_rank(
                unread, world_size, batch_size, drop_last, pad_ranks, even=even, rank=number
            )
            for number in (rank, world_size - 1)  # no share is longer than the last
        )
        # A rank one sample short repeats one as its very last, where no resume can inherit it.
        self._spare = np.zeros(0, np.int64)
        if self._end > self._own:
            place = np.array([rank * len(cards) // world_size], np.int64)
            self._spare = self._deck.samples(cards.locate(place)[0])

    def spans(self) -> Iterator[Span]:
        step = self._batch_size * max(1, SPAN_SAMPLES // self._batch_size)
        for begin in range(self._begin, self._end, step):
            end = min(begin + step, self._end)
            if begin < self._own:
                samples, holds = self._lanes.take(begin, min(end, self._own))
                if end > self._own:
                    samples = np.r_[samples, self._spare]
            else:
                samples, holds = self._spare, None
            yield Span(samples, [*range(0, end - begin, self._batch_size), end - begin], holds)

    def progress_after(self, batches: int) -> Progress:
        """Where the epoch stands once this pass has delivered so many batches.

        It is not over while another rank has a batch left, so that any rank's state serves all.
        """
        taken = self._begin + batches * self._batch_size
        if taken >= self._end_of_epoch:
            return Progress(self._start.epoch + 1)
        legs = (*self._old_legs, (self._world_size, taken))
        done = self._start.batches + batches
        return self._start._replace(batches=done, legs=legs, recipe=self._recipe)

    def _share(self, cards: Intervals, rank: int, world_size: int) -> tuple[Lanes | Turns, int]:
        begin, end = rank * len(cards) // world_size, (rank + 1) * len(cards) // world_size
        own, key, recipe = cards.cut([begin], [end]), derive_key(self._deck.key, rank), self._recipe
        lanes_of = partial(Lanes, self._deck, recipe)
        if recipe.workers == 1:
            return lanes_of(own, key), len(own)
        return Turns(own, recipe.workers, recipe.turn, key, lanes_of), len(own)
