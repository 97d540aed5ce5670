"""Each kind of cache, through a loader."""

import tracemalloc
from itertools import islice

import numcodecs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpipe import ChunkDataset, ChunkLoader
from fastpipe.engine.groups import memory_for_whole_bands
from fastpipe.formats import Source, StoredArray, reading
from fastpipe.native import calls as native
from tests.datasets.stores import numbered, write_store
from tests.formats.helpers import write_v2

pytestmark = pytest.mark.filterwarnings("ignore:.*to mix well", "ignore:.*To be faster")


class Uneven(StoredArray):
    def __init__(self, first, lengths):
        self.name, self.dtype, self._first = f"uneven {first}", np.dtype("i8"), first
        self.band_edges, self.band_rows = np.cumsum([0, *lengths]), max(lengths)
        self.shape = (sum(lengths), 2)

    def read_band(self, band, out, fetched=None):
        out[:] = self._first + np.array(self.rows_of(band))[: len(out), None]


class OneArray(Source):
    is_array = True

    def __init__(self, array):
        self.name, self._array = array.name, array

    def array_shapes(self):
        return {"": self._array.shape}

    def open_array(self, path, missing="fill"):
        return self._array


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=30), min_size=1, max_size=3),
    st.integers(1, 12),
    st.sampled_from([True, False, "chunks"]),
    st.sampled_from([0, 2]),
)
def test_bands_of_unequal_length(lengths, room, shuffle, threads):
    firsts = np.cumsum([0, *map(sum, lengths)]).tolist()
    sources = [OneArray(Uneven(*both)) for both in zip(firsts, lengths, strict=False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastpipe.datasets.chunked.open_sources", lambda *_, **__: sources)
        dataset = ChunkDataset("", {"x": ""}, windows={"x": [-1, 0]}, pad=True)
    memory = room * memory_for_whole_bands(dataset.fields, dataset.index)
    loader = ChunkLoader(dataset, 7, shuffle, memory=memory, threads=threads)
    order = list(loader.sampler)
    rows = torch.cat([batch["x"][:, :, 0] for batch in loader]).tolist()
    assert sorted(order) == list(range(firsts[-1]))
    assert rows == [[row if row in firsts else row - 1, row] for row in order]
    assert dataset[order[0]]["x"][:, 1].tolist() == rows[0]


@pytest.mark.parametrize("threads", [0, 2, 12])
@pytest.mark.parametrize("pad_mode", ["edge", "zeros"])
def test_rows_used_once_are_decoded_straight_into_the_batch(
    tmp_path, monkeypatch, threads, pad_mode
):
    data = numbered(203, 4096) + 1
    store = write_store(tmp_path / "s", {"x": data}, 1)
    dataset = ChunkDataset(
        store, {"now": "x", "past": "x"}, windows={"past": [-2, 0]}, pad=True, pad_mode=pad_mode
    )
    loader = ChunkLoader(dataset, 24, True, seed=0, memory=data.nbytes // 10, threads=threads)
    left = []

    def noting(takes, *rest):
        left.extend([row for _, rows, _ in takes for row in rows.flat])
        reading.carry_out(takes, *rest)

    monkeypatch.setattr("fastpipe.engine.gather.carry_out", noting)
    for _ in range(2):
        order = np.array(list(loader.sampler))
        batches = list(loader)
        past = data[np.stack([np.maximum(order - 2, 0), order], 1)]
        past[order < 2, 0] *= pad_mode == "edge"
        assert np.array_equal(torch.cat([batch["now"] for batch in batches]), data[order])
        assert np.array_equal(torch.cat([batch["past"] for batch in batches]), past)
    assert left.count(native.LEFT_ROW) > 0.85 * 2 * 3 * 203


@pytest.mark.usefixtures("traceable")
def test_strings_of_uneven_size_keep_to_memory(tmp_path):
    sizes = np.repeat(np.where(np.random.default_rng(2).random(200) < 0.1, 30_000, 500), 20)
    data = np.array([bytes([row % 251]) * size for row, size in enumerate(sizes)], object)
    write_v2(tmp_path, data, (20,), numcodecs.Zstd(), [numcodecs.VLenBytes()], fill_value=None)
    loader = ChunkLoader(tmp_path, 8, True, memory="3MiB", threads=2)
    expected = iter(data[list(loader.sampler)])
    tracemalloc.start()
    try:
        assert all(value == next(expected) for batch in islice(loader, 50) for value in batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(list(expected)) == len(data) - 400
    assert peak < loader.memory + 5 * 2**20 < sizes.sum()  # each thread holds a band twice over
