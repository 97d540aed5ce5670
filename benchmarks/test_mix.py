"""Mixing loaders.

Two loaders each read half of the episodes of the four-camera store, in its zstd layout, with half
of the memory. By themselves, they are read in turn by a plain loop. The step is empty, so all of
the mix's own cost shows.
"""

from itertools import chain

import pytest
import torch

from benchmarks.contender import rate
from benchmarks.workload import (
    BATCH,
    FRAMES,
    MEMORY,
    check_targets,
    race,
    robot_dataset,
    robot_store,
)
from fastpipe import ChunkLoader, Mix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALONE, BY_HAND = "the loaders by themselves", "the same, joined with torch.cat"
JOINED, WEIGHTED = "Mix", "Mix with weights"


def test_mix(benchmark, store_folder):
    halves = robot_dataset(robot_store(store_folder, "zstd-40", FRAMES)).split(0.5, seed=0)

    def loaders():
        return [ChunkLoader(half, BATCH // 2, True, memory=MEMORY // 2) for half in halves]

    alone, joined, weighted = loaders(), Mix(loaders()), Mix(loaders(), weights=[1, 1])
    epochs = {
        ALONE: lambda: chain.from_iterable(zip(*alone, strict=False)),
        BY_HAND: lambda: (
            {name: torch.cat([first[name], second[name]]) for name in first}
            for first, second in zip(*alone, strict=False)
        ),
        JOINED: lambda: joined,
        WEIGHTED: lambda: weighted,
    }

    contenders = {
        label: lambda epoch=epoch: rate(len(batch["state"]) for batch in epoch())
        for label, epoch in epochs.items()
    }
    rounds = dict.fromkeys(epochs, 7) | {BY_HAND: 2}
    rates = race(benchmark, "Two loaders, batch 16 each", contenders, rounds, (JOINED, WEIGHTED))
    check_targets(rates, {(JOINED, ALONE): 0.95, (WEIGHTED, ALONE): 0.95})
