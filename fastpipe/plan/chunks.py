"""One epoch's samples in a row, before ranks and lanes deal them out.

Under "lanes" the deck is runs of neighbouring blocks in random order, each block shuffled within
itself, so that any stretch of it reads few chunks. Nothing here has an entry per sample.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastpipe.plan import Integers
from fastpipe.plan.hashing import derive_key, mix, permutation, permute
from fastpipe.plan.intervals import Intervals
from fastpipe.plan.laps import count_pieces, stretches_of_epoch
from fastpipe.plan.recipe import Population, Recipe

_BLOCKS_SAMPLED = 1024


class Blocks(NamedTuple):
    """The block around each of some cards."""

    first_rows: Integers
    end_rows: Integers
    cards_before: Integers  # within the block
    cards_from: Integers  # this card, and those after it in the block


class Deck:
    """Maps cards, numbered 0 up to `len(deck)`, to sample numbers."""

    def __init__(self, population: Population, recipe: Recipe, seed: int, epoch: int) -> None:
        self._population, self._recipe = population, recipe
        self.key = derive_key(seed, epoch)
        parts, facts = [], []
        for quota, key, part in stretches_of_epoch(population, recipe, seed, epoch):
            parts.append(part)
            facts.append((quota.start, quota.end, key))
        runs = Intervals.join(parts)
        lap_of_run = np.repeat(np.arange(len(parts)), [len(part.starts) for part in parts])
        if recipe.kind == "lanes" and len(parts) > 1:
            order = permutation(len(lap_of_run), self.key)
            runs, lap_of_run = Intervals(runs.starts[order], runs.lengths[order]), lap_of_run[order]
        if recipe.kind == "lanes" and recipe.algorithm > 1 and recipe.shares > 1:
            runs, origins = self._spread_over_shares(runs)
            lap_of_run = lap_of_run[origins]
        self._runs = runs
        starts, ends, self._keys = np.array(facts, np.uint64)[lap_of_run].T
        self._quota_starts, self._quota_ends = starts.astype(np.int64), ends.astype(np.int64)

    def __len__(self) -> int:
        return len(self._runs)

    def cards(self) -> Intervals:
        """Every card, in the order in which ranks share them out.

        Under "lanes" that starts at a random card and goes round. Each sample is then as likely to
        be at any place as at another, however long its block is.
        """
        is_turned = self._recipe.kind == "lanes" and self._recipe.algorithm > 1
        first = derive_key(self.key) % len(self) if is_turned else 0
        return Intervals([first, 0], [len(self) - first, first])

    @cached_property
    def mean_block(self) -> float:
        """About how many cards in a row share a block."""
        probes = min(len(self), _BLOCKS_SAMPLED)
        blocks = self.blocks(np.arange(probes, dtype=np.int64) * len(self) // probes)
        # A block is met in proportion to its length, which a harmonic mean undoes.
        return probes / math.fsum((1 / (blocks.cards_before + blocks.cards_from)).tolist())

    def samples(self, cards: Integers) -> Integers:
        kind = self._recipe.kind
        if kind == "exact" and len(self._keys) > 1:
            cards = permute(cards, len(self), self.key)
        unshuffled, run = self._runs.locate(cards)
        if kind == "sequential":
            return unshuffled
        start, end = self._quota_starts[run], self._quota_ends[run]
        if kind == "lanes":
            _, _, start, end = self._block_bounds(unshuffled, run)
        places = permute(unshuffled - start, end - start, mix(start, self._keys[run]))
        samples: Integers = start + places
        return samples

    def blocks(self, cards: Integers) -> Blocks:
        unshuffled, run = self._runs.locate(cards)
        first_rows, end_rows, start, end = self._block_bounds(unshuffled, run)
        before = np.minimum(unshuffled - start, cards - self._runs.offsets[run])
        after = np.minimum(end - unshuffled, self._runs.offsets[run + 1] - cards)
        return Blocks(first_rows, end_rows, before, after)

    def _spread_over_shares(self, runs: Intervals) -> tuple[Intervals, Integers]:
        """Cut runs that would fill too much of one share. Also gives the run of each piece."""
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        share, count = len(runs) // self._recipe.shares, len(runs.starts)
        if count_pieces(runs.lengths, np.ones_like(runs.lengths), share, self._recipe).max() == 1:
            return runs, np.arange(count, dtype=np.int64)
        first, last = (
            grid.locate(index.locate(samples).inside())[0]
            for samples in (runs.starts, runs.starts + runs.lengths - 1)
        )
        pieces = count_pieces(runs.lengths, last - first + 1, share, self._recipe)
        blocks = np.minimum(pieces, last - first + 1)
        pieces = -(-pieces // blocks) * blocks  # as many of each block
        turns, run = Intervals(np.zeros_like(pieces), pieces).locate(np.arange(pieces.sum()))
        # A run's pieces lie evenly along the deck, and come from each of its blocks in turn.
        order = np.argsort((turns + run / count) / pieces[run], kind="stable")
        turns, run = turns[order], run[order]
        lengths, blocks, pieces = runs.lengths[run], blocks[run], pieces[run]
        piece = turns % blocks * (pieces // blocks) + turns // blocks
        begins, ends = piece * lengths // pieces, (piece + 1) * lengths // pieces
        return Intervals(runs.starts[run] + begins, ends - begins), run[ends > begins]

    def _block_bounds(
        self, samples: Integers, run: Integers
    ) -> tuple[Integers, Integers, Integers, Integers]:
        """In rows, then in samples. Blocks are cut in rows, since chunks are."""
        index, grid = self._population.index, self._population.grids[self._recipe.lead]
        assert index is not None
        first_rows, end_rows = grid.bounds(grid.locate(index.locate(samples).inside())[0])
        start = np.maximum(index.samples_before(first_rows), self._quota_starts[run])
        end = np.minimum(index.samples_before(end_rows), self._quota_ends[run])
        return first_rows, end_rows, start, end


def open_blocks(population: Population, recipe: Recipe, world_size: int) -> int:
    """How many blocks a rank's lanes draw on at once. A short share has few to open."""
    deck = Deck(population, recipe._replace(shares=world_size), seed=0, epoch=0)
    share = max(1, len(deck) // world_size)
    probes = min(share, 8 * recipe.lanes)
    blocks = deck.blocks(np.arange(probes, dtype=np.int64) * share // probes)
    return min(recipe.lanes, len(np.unique(blocks.first_rows)))
