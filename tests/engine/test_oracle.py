"""Random stores, windows and budgets against the definition of a sample."""

import random
from itertools import islice, pairwise

import numpy as np
import pytest

from fastpipe import ChunkDataset, ChunkLoader
from fastpipe.engine.budget import Demand, least_memory
from fastpipe.engine.groups import one_group_per_column
from fastpipe.formats.decoded_dir import DecodedDir
from tests.datasets.stores import CODECS, assert_batch_is, oracle, write_store

pytestmark = pytest.mark.filterwarnings("ignore::fastpipe.FastpipeWarning")
DTYPES = ["u1", "<i2", ">u2", "<f4", ">f8", "<i8", "?", "<f2"]


def random_case(draw, folder):
    lengths = [draw.choice([0, 1, 2, 5, 9, 17, 30, 44]) for _ in range(draw.randint(0, 6))]
    lengths.insert(draw.randint(0, len(lengths)), draw.randint(25, 60))
    ends = np.cumsum(lengths).tolist()
    values = np.random.RandomState(draw.randrange(2**31))
    arrays = {}
    for name in "abc"[: draw.randint(1, 3)]:
        shape = (ends[-1], *(draw.randint(1, 5) for _ in range(draw.randint(0, 2))))
        dtype = draw.choice(DTYPES)
        arrays[name] = values.randint(0, 2 if dtype == "?" else 250, shape).astype(dtype)
    # Sources end at episode edges, unless the episodes are given apart from the stores.
    given = draw.random() < 0.3
    inner = range(1, ends[-1]) if given else sorted(set(ends[:-1]) - {0, ends[-1]})
    cuts = [0, *sorted(draw.sample(inner, min(len(inner), draw.choice([0, 0, 1, 4])))), ends[-1]]
    sources = []
    for start, end in pairwise(cuts):
        chunks = {
            name: (
                draw.choice([1, 2, 3, 4, 8, 13, 40, 200]),
                *(draw.choice([size, size, -(-size // 2)]) for size in array.shape[1:]),
            )
            for name, array in arrays.items()
        }
        own = None if given else [e - start for e in ends if start < e <= end]
        parts = {name: array[start:end] for name, array in arrays.items()}
        sources.append(write_store(folder / f"{start}", parts, chunks, own, draw.choice([*CODECS])))
    choices = [[0], [-1, 0], range(6), [-6, -3, 0], [2, 4], [5, -2, 5], [-4]]
    windows = {name: draw.choice(choices) for name in arrays if draw.random() < 0.6}
    pad = draw.choice([False, True, (draw.randint(0, 4), draw.randint(0, 7))])
    pad_mode = draw.choice(["edge", "edge", "zeros", "stride"])
    dataset = ChunkDataset(
        sources, windows=windows, pad=pad, pad_mode=pad_mode, episodes=ends if given else "auto"
    )
    return dataset, oracle(arrays, ends, windows, pad, pad_mode)


@pytest.mark.parametrize("seed", range(200))
def test_batches_match_the_oracle(seed, tmp_path):
    draw = random.Random(seed)
    dataset, samples = random_case(draw, tmp_path)
    assert len(dataset) == len(samples)
    groups = one_group_per_column(dataset.fields, dataset.index)
    folder = tmp_path / "decoded" if draw.random() < 0.15 else None
    least = least_memory(Demand(groups, 1, disk=folder and DecodedDir(folder, 2**30)))
    whole = sum(group.total_bytes for group in groups)
    memory = least + int(draw.choice([0, 0.05, 0.2, 0.5, 0.9, 1]) * (whole - least))
    batch_size, drop_last = draw.choice([1, 3, 8, 16]), draw.random() < 0.3
    loader = ChunkLoader(
        dataset,
        batch_size,
        shuffle=draw.choice([True, True, "chunks", "chunks", False]),
        drop_last=drop_last,
        seed=seed,
        memory=memory,
        threads=draw.choice([0, 1, 3]),
        decoded_dir=folder,
    )
    list(islice(loader, 2))  # an abandoned pass must leave the cache sound
    for _ in range(2):
        order = list(loader.sampler)
        batches = list(loader)  # all are checked after the last has been made
        assert len(batches) == len(loader)
        kept = len(samples) - (len(samples) % batch_size if drop_last else 0)
        assert len(order) == len(set(order)) == kept
        for number, batch in enumerate(batches):
            wanted = order[number * batch_size : (number + 1) * batch_size]
            assert_batch_is(batch, [samples[sample] for sample in wanted])
    for number in draw.sample(range(len(samples)), 3):
        assert_batch_is({k: v[None] for k, v in dataset[number].items()}, [samples[number]])


@pytest.mark.parametrize(("length", "before", "after"), [(16, 1, 7), (8, 0, 0)])
@pytest.mark.parametrize("memory", ["2GiB", "12KiB"])
def test_equals_diffusion_policys_sampler(outside_data, length, before, after, memory):
    stores = outside_data / "robot-stores"
    expected = np.load(stores / f"pusht.windows-{length}-{before}-{after}.npz")
    names = ["action", "state", "keypoint", "n_contacts"]
    loader = ChunkLoader(
        stores / "pusht.zarr",
        7,
        keys=names,
        windows={"*": range(length)},
        pad=(before, after),
        memory=memory,
    )
    batches = list(loader)
    for name in names:
        got = np.concatenate([batch[name] for batch in batches])
        np.testing.assert_array_equal(got, expected[f"data/{name}"], strict=True)
    real = ~np.concatenate([batch["action_is_pad"] for batch in batches])
    assert real.argmax(1).tolist() == expected["indices"][:, 2].tolist()
    assert (real.argmax(1) + real.sum(1)).tolist() == expected["indices"][:, 3].tolist()
