"""fastpipe.DataLoader over more chunks than fit: it reads ahead, and nothing else changes."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, RandomSampler, Subset, WeightedRandomSampler, get_worker_info

from fastpipe import ChunkDataset, DataLoader, FastpipeWarning, open_arrays
from fastpipe.formats.cache import CACHE
from tests.datasets.stores import numbered, write_store
from tests.processes import needs_fork

pytestmark = pytest.mark.filterwarnings(
    "error::fastpipe.FastpipeWarning", "ignore:This DataLoader will"
)
ROWS, WIDTH, CHUNK = 2400, 2048, 20
DATA_BYTES = ROWS * WIDTH * 4
MEMORY = DATA_BYTES // 3
FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
READERS = {"here": {}, "threads": {"threads": 2}, "fork": FORK}
each_reader = pytest.mark.parametrize("readers", READERS.values(), ids=READERS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("ahead") / "s", {"x": numbered(ROWS, WIDTH)}, CHUNK)


class Rows(Dataset):
    """Each sample tells what its process had decoded by then."""

    def __init__(self, store, change=None):
        self.rows, self.change, self.seen = open_arrays(store)["x"], change, []
        self.visits = np.zeros(ROWS, int)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row, worker = self.rows[index], get_worker_info()
        self.seen.append(index)
        self.visits[index] += 1
        sample = {"x": row, "worker": worker.id if worker else 0, "decoded": CACHE.decoded_bytes}
        return self.change(sample) if self.change else sample


def decodings(batches):
    workers, decoded = (torch.cat([b[name] for b in batches]) for name in ("worker", "decoded"))
    return sum(int(decoded[workers == n].max()) for n in workers.unique()) / DATA_BYTES


def rows_of(batches):
    rows = torch.cat([batch["x"] for batch in batches])
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


@each_reader
def test_the_order_is_exact_and_a_chunk_serves_many_samples(store, readers):
    CACHE.clear()
    loader = DataLoader(Rows(store), 8, True, seed=1, memory=MEMORY, **readers)
    plain = DataLoader(range(ROWS), 8, True, seed=1)
    for _ in range(2):
        batches = list(loader)
        assert rows_of(batches) == torch.cat(list(plain)).tolist()
        assert decodings(batches) < 4  # where reading each sample in its turn takes 13
    assert "time(s) an epoch" in repr(loader)


@each_reader
def test_samples_that_a_collate_fn_keeps_stay_as_they_were(store, readers):
    kept = []

    def keeping(samples):
        kept.extend((sample["x"], int(sample["x"][0])) for sample in samples)
        return all(row[0] == number for row, number in kept[::16])

    assert all(DataLoader(Rows(store), 8, True, collate_fn=keeping, memory=MEMORY, **readers))


@each_reader
def test_a_sampler_gets_the_same_speed(store, readers):
    def sampler():
        weights = torch.linspace(0, 1, ROWS) ** 3
        return WeightedRandomSampler(weights, ROWS, generator=torch.Generator().manual_seed(0))

    CACHE.clear()
    batches = list(DataLoader(Rows(store), 8, sampler=sampler(), memory=MEMORY, **readers))
    assert rows_of(batches) == list(sampler()) and decodings(batches) < 4


def with_noise(sample):
    return {"x": sample["x"], "noise": random.random() + np.random.rand() + torch.rand(()).item()}


def mixed_up(samples):
    return [int(s["x"][0]) for s in samples], [s["noise"] for s in samples], random.random()


@needs_fork
def test_random_numbers_depend_on_neither_memory_nor_workers_nor_a_resume(store):
    def make(memory, workers):
        options = {**FORK, "num_workers": workers, "memory": memory, "collate_fn": mixed_up}
        return DataLoader(Rows(store, with_noise), 8, True, seed=1, **options)

    expected, stopped, resumed = list(make("1GiB", 1)), make(MEMORY, 2), make(MEMORY, 3)
    before = list(islice(stopped, 100))
    resumed.load_state_dict(stopped.state_dict())
    assert before + list(resumed) == expected
    assert len({draw for _, noise, last in expected for draw in (*noise, last)}) == ROWS + 300


@needs_fork
def test_nor_do_they_where_only_some_samples_read_chunks(store):
    class Plain(Dataset):
        def __len__(self):
            return 600

        def __getitem__(self, index):
            return with_noise({"x": np.full(WIDTH, -index, "i4")})

    dataset, options = (
        Rows(store, with_noise) + Plain(),
        {**FORK, "seed": 1, "collate_fn": mixed_up},
    )
    roomy, tight = (
        list(DataLoader(dataset, 8, True, memory=m, **options)) for m in (2**30, 2 * MEMORY)
    )
    assert roomy == tight


@needs_fork
def test_subsets_with_other_keys_or_a_new_length_and_batches_of_the_datasets_own(store):
    assert list(DataLoader(Subset({"a": 1, "b": 2}, ["a", "b"]), None)) == [1, 2]
    part = Subset(Rows(store), list(range(400)))
    loader = DataLoader(part, 8, sampler=RandomSampler(part), memory=MEMORY)
    part.indices += range(400, 800)
    assert sorted(rows_of(list(loader))) == list(range(800))

    class Own(Rows):
        def __getitems__(self, indices):
            return [f"own {int(self[index]['x'][0])}" for index in indices]

    loader = DataLoader(Own(store), 1, "chunks", memory=DATA_BYTES * 4 // 5, **FORK)
    assert all(batch[0].startswith("own") for batch in islice(loader, 9))


def fails_at_777(sample):
    return {**sample, "ratio": 1 / (int(sample["x"][0]) - 777)}


@each_reader
def test_an_error_still_arrives_at_its_own_batch(store, readers):
    loader = DataLoader(Rows(store, fails_at_777), 8, True, seed=2, memory=MEMORY, **readers)
    place, delivered = list(loader.sampler).index(777), []
    with pytest.raises(ZeroDivisionError):
        delivered.extend(loader)
    assert len(delivered) == place // 8 > 30


def sometimes_odd(sample):
    number = int(sample["x"][0])
    extra = {0: np.zeros(9000), 1: lambda: None}.get(number % 200)
    row = torch.from_numpy(sample["x"])
    if number % 2:
        row.note = number
    return {"x": row, "extra": extra}


def test_kept_samples_stay_as_they_were_and_odd_ones_still_come(store):
    loader = DataLoader(Rows(store, sometimes_odd), 8, True, seed=1, collate_fn=list, memory=MEMORY)
    order = list(loader.sampler)
    samples = [sample for batch in loader for sample in batch]
    assert [getattr(s["x"], "note", 0) for s in samples] == [n % 2 * n for n in order]
    assert loader.dataset.seen[: ROWS // 2] != order[: ROWS // 2]  # they were read ahead
    assert rows_of([{"x": sample["x"][None]} for sample in samples]) == order
    assert [n for n, s in zip(order, samples, strict=True) if s["extra"] is not None] == [
        n for n in order if n % 200 < 2
    ]


def test_looking_at_a_dataset_leaves_its_state_alone(store):
    in_order, by_chunks = Rows(store), Rows(store)
    list(DataLoader(in_order, 8, memory=MEMORY // 8))
    assert in_order.seen == list(range(ROWS))
    loader = DataLoader(by_chunks, 8, "chunks", memory=DATA_BYTES * 3 // 4)
    assert rows_of(list(loader)) == by_chunks.seen and "open runs" in repr(loader)
    assert (by_chunks.visits == 1).all()


@needs_fork
def test_with_chunks_a_batch_draws_on_every_worker(store):
    options = {**FORK, "num_workers": 4, "seed": 0, "memory": DATA_BYTES * 4 // 5}
    loader = DataLoader(Rows(store), 16, "chunks", **options)
    order, batches = list(loader.sampler), list(loader)
    assert rows_of(batches) == order and sorted(order) == list(range(ROWS))
    assert all(batch["worker"].bincount().tolist() == [4] * 4 for batch in batches)
    assert decodings(batches) < 1.7


@each_reader
@pytest.mark.parametrize("kind", [Rows, ChunkDataset])
def test_decoded_dir_decodes_each_chunk_once(store, tmp_path, readers, kind, monkeypatch):
    def epoch():
        options = {"memory": MEMORY // 4, "decoded_dir": tmp_path, **readers}
        loader = DataLoader(dataset, 64, True, **options)
        assert list(loader.sampler) == rows_of(list(loader))

    dataset = kind(store)
    epoch()
    assert len(list(tmp_path.glob("*/??/*"))) == ROWS // CHUNK
    monkeypatch.delattr("fastpipe.formats.protocol.StoredArray.new_band")
    epoch()


def test_a_decoded_dir_that_cannot_serve_is_told_of(store, tmp_path):
    with pytest.warns(FastpipeWarning, match="decoded_dir has no effect"):
        list(DataLoader(range(8), 2, decoded_dir=tmp_path))
    with pytest.raises(ValueError, match="lies inside"):
        DataLoader(Rows(store), decoded_dir=store / "x" / "kept")
