"""Randomness from integer hashing, so that no order depends on a library's generator."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from fastpipe.plan import Integers

Hashes = NDArray[np.uint64]

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_FEISTEL_ROUNDS = 10  # with 6, some pairs in a range of ten come up a fifth too often


def derive_key(*numbers: int) -> int:
    """A 64-bit key for a sequence of integers. (1, 2) and (2, 1) give unrelated keys."""
    text = ",".join(str(int(number)) for number in numbers)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(values: Integers | Hashes, key: int | Hashes) -> Hashes:
    """64 random-looking bits for each value. Under one key, different values never collide."""
    bits: Hashes = values.astype(np.uint64) * _STEP + np.asarray(key, np.uint64)
    bits ^= bits >> np.uint64(30)
    bits *= _FIRST
    bits ^= bits >> np.uint64(27)
    bits *= _SECOND
    bits ^= bits >> np.uint64(31)
    return bits


def permutation(size: int, key: int) -> Integers:
    """All of `range(size)`, shuffled."""
    return np.argsort(mix(np.arange(size, dtype=np.int64), key))


def permute(values: Integers, sizes: int | Integers, keys: int | Hashes) -> Integers:
    """Where each value lands in a shuffle of `range(size)`, without making that shuffle.

    A Feistel network shuffles a rectangle that just holds the range. A value that lands in the
    spare corner goes through again.
    """
    limits = np.broadcast_to(np.asarray(sizes, np.uint64), values.shape)
    round_keys = np.broadcast_to(np.asarray(keys, np.uint64), values.shape)
    landed = _shuffle_rectangle(values.astype(np.uint64), limits, round_keys)
    outside = np.flatnonzero(landed >= limits)
    while len(outside):
        landed[outside] = _shuffle_rectangle(landed[outside], limits[outside], round_keys[outside])
        outside = outside[landed[outside] >= limits[outside]]
    return landed.astype(np.int64)


def permute_all(size: int, keys: Hashes) -> Integers:
    """A row of `permute(range(size), size, key)` for each key, several times faster.

    The whole rectangle is at hand, so a round hashes each column once, and not each value.
    """
    width = math.isqrt(size - 1) + 1
    height = -(-size // width)
    left, right = np.divmod(np.tile(np.arange(width * height), (len(keys), 1)), width)
    rows = np.arange(len(keys))[:, None]
    for number in range(_FEISTEL_ROUNDS):
        shifts = _shifts(
            np.arange(width, dtype=np.uint64), number, keys[:, None], np.uint64(height)
        )
        left += shifts.view(np.int64).take(right + rows * width)
        left -= height * (left >= height)
        left, right, height, width = right, left, width, height
    landing: Integers = left * width + right
    landed = landing[:, :size].copy()
    while len((outside := np.nonzero(landed >= size))[0]):
        landed[outside] = landing[outside[0], landed[outside]]
    return landed


def _shuffle_rectangle(values: Hashes, sizes: Hashes, keys: Hashes) -> Hashes:
    width = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    height = (sizes + width - np.uint64(1)) // width
    left, right = np.divmod(values, width)
    for number in range(_FEISTEL_ROUNDS):
        left = left + _shifts(right, number, keys, height)
        left = np.minimum(left, left - height)  # modulo height: a wrong subtraction wraps to huge
        left, right, height, width = right, left, width, height
    shuffled: Hashes = left * width + right
    return shuffled


def _shifts(columns: Hashes, number: int, keys: Hashes, height: Hashes | np.uint64) -> Hashes:
    """How far this round turns each column."""
    bits = mix(columns | np.uint64(number << 40), keys) >> np.uint64(32)
    return bits * height >> np.uint64(32)
