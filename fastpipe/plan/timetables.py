"""Where a rank's cards are cut into lanes, and when each lane goes through its own."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan import Integers
from fastpipe.plan.chunks import Deck
from fastpipe.plan.hashing import permutation
from fastpipe.plan.intervals import Intervals

_GOLDEN = (math.sqrt(5) - 1) / 2
_SHORT_LANE = 0.3  # of a block. Longer ones mix better, but open more blocks than the budget has.


class Timetable(NamedTuple):
    edges: Integers  # lane i has the places `edges[i]` up to `edges[i + 1]`
    backward: NDArray[np.bool_]  # by lane: whether it takes them from last to first
    rounds: int
    # By lane: so many cards go at a steady pace, from one round until another.
    stretches: tuple[tuple[Integers, NDArray[np.float64], NDArray[np.float64]], ...]


def zigzag(size: int, lanes: int, block: float) -> Timetable:
    r"""A timetable that ignores where blocks begin, and so favours no sample at any position.

    Neighbouring lanes run in opposite directions. Where their edge cuts a block, they both begin
    in it or both end in it, so it is still read once. To keep as many blocks open at an epoch's
    ends as in its middle, two short lanes lie between each two long ones:

        last round      /\/\        /\/\
                       /    \      /    \
                      /      \    /      \
        first round \/        \/\/        \/
    """
    lanes = min(lanes, math.ceil(size / block))
    block = min(block, size / lanes)
    edges = np.arange(lanes + 1) * size / lanes
    # Lanes begin at all depths of their blocks, or they would all need their next ones at once.
    inner = edges[2:-1:2]
    depths = np.arange(1, len(inner) + 1) * _GOLDEN % 1 * block
    inner += (depths - inner + block / 2) % block - block / 2
    edges[1:-1:2] = (edges[:-2:2] + edges[2::2]) / 2
    short = np.minimum(_SHORT_LANE * block, np.diff(edges) / 3)
    cuts = np.column_stack([edges[:-1], edges[:-1] + short, edges[1:] - short])
    places = np.r_[np.rint(cuts.ravel()).astype(np.int64), size]
    rounds = math.ceil(size / lanes - 2 * _SHORT_LANE * block)
    brief = _SHORT_LANE * block
    early, long, late = (0.0, brief), (0, rounds), (rounds - brief, rounds)
    numbers = np.flatnonzero(np.diff(places))
    begins, ends = np.array([early, long, late, late, long, early])[numbers % 6].T
    places = np.r_[places[numbers], size]
    return Timetable(places, numbers % 2 == 0, rounds, ((np.diff(places), begins, ends),))


def snapped_to_blocks(deck: Deck, cards: Intervals, lanes: int, key: int) -> Timetable:
    """Algorithm 1's, kept for its states. It takes long blocks early and short ones late.

    Lanes begin at block edges. Each goes through its first block at a pace of its own, between two
    thirds and twice the usual, and makes up the difference in its last.
    """
    size = len(cards)
    even = np.arange(lanes, dtype=np.int64) * size // lanes
    values, which = cards.locate(even)
    snapped = np.maximum(even - deck.blocks(values).cards_before, cards.offsets[which])
    edges = np.r_[np.unique(snapped), size]
    lengths = np.diff(edges)
    count = len(lengths)
    rounds = -(-size // count)
    first_block = deck.blocks(cards.locate(edges[:-1])[0]).cards_from
    outer = np.where(first_block < lengths, np.minimum(first_block, lengths // 2), 0)
    pace = 0.5 + (permutation(count, key) + 0.5) / count
    first_ends = rounds * (outer / lengths) * pace
    last_begins = first_ends + rounds * ((lengths - 2 * outer) / lengths)
    stretches = (
        (outer, np.zeros(count), first_ends),
        (lengths - 2 * outer, first_ends, last_begins),
        (outer, last_begins, np.full(count, float(rounds))),
    )
    return Timetable(edges, np.zeros(count, bool), rounds, stretches)
