"""How much is decoded, how well batches mix, and how much memory is held."""

import re
import tracemalloc
import warnings
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from fastpipe import ChunkDataset, ChunkLoader, FastpipeWarning, to_zarr
from fastpipe.datasets.fields import Column
from tests.datasets.stores import numbered, write_metadata, write_store

ROW = 256  # bytes
CHUNK = 40
pytestmark = pytest.mark.filterwarnings("ignore:.*give no sample")


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """192 chunks, in episodes that ignore chunk edges."""
    rows = 192 * CHUNK
    cuts = np.random.RandomState(0).choice(np.arange(1, rows), 40, replace=False)
    arrays = {"cam0": numbered(rows), "cam1": numbered(rows), "action": numbered(rows, 1)}
    chunks = {"cam0": CHUNK, "cam1": CHUNK, "action": 1000}
    path = tmp_path_factory.mktemp("ragged") / "s.zarr"
    return write_store(path, arrays, chunks, [*sorted(cuts), rows])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """2,000 chunks."""
    path = tmp_path_factory.mktemp("large") / "s.zarr"
    return write_store(path, {"x": numbered(2000 * CHUNK)}, CHUNK)


def reads_per_chunk(decoded, name):
    counts = [count for (array, _), count in decoded.items() if name in array]
    return sum(counts) / len(counts)


@pytest.mark.parametrize("pad", [False, True, (1, 7)])
@pytest.mark.parametrize(("history", "limit"), [({}, 1.02), ({"cam*": [-1, 0]}, 1.35)])
@pytest.mark.parametrize("room", [64, 160])
def test_each_chunk_is_decoded_about_once(ragged, decoded, pad, history, limit, room):
    windows = {"action": range(50), **history}
    memory = room * CHUNK * 2 * ROW
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FastpipeWarning)
        loader = ChunkLoader(ragged, 32, "chunks", seed=0, windows=windows, pad=pad, memory=memory)
    assert sum(len(batch["cam0"]) for batch in loader) == len(loader.dataset)
    assert reads_per_chunk(decoded, "cam0") <= limit
    assert reads_per_chunk(decoded, "action") == 1


def test_arrays_with_unlike_chunks_are_decoded_about_once(tmp_path, decoded):
    arrays = {name: numbered(12_000) for name in "abc"}
    store = write_store(tmp_path / "s", arrays, {"a": 40, "b": 64, "c": 23})
    list(ChunkLoader(store, 32, "chunks", seed=0, memory=4000 * 3 * ROW))
    rows = {"a": 40, "b": 64, "c": 23}
    assert sum(rows[array[-1]] * n for (array, _), n in decoded.items()) <= 1.25 * 3 * 12_000


def test_sources_with_unlike_chunks_are_decoded_about_once(tmp_path, decoded):
    lengths = np.random.RandomState(1).randint(5, 200, 300).tolist()
    firsts = np.cumsum([0, *lengths])
    stores = [
        write_store(tmp_path / f"{number}", {"x": numbered(rows, first=firsts[number])}, rows)
        for number, rows in enumerate(lengths)
    ]
    loader = ChunkLoader(stores, 32, "chunks", seed=0, keys="x", memory=sum(lengths) * ROW // 3)
    assert sorted(torch.cat(list(loader))[:, 0].tolist()) == list(range(sum(lengths)))
    assert reads_per_chunk(decoded, "x") <= 1.05


@pytest.mark.parametrize(("offsets", "limit"), [([0, 1000], 2.05), ([-500, -499, 0, 1, 777], 3.4)])
def test_far_apart_offsets_decode_each_chunk_once_for_each(large, decoded, offsets, limit):
    dataset = ChunkDataset(large, "x", windows={"x": offsets})
    loader = ChunkLoader(
        dataset, 256, "chunks", seed=0, memory=300 * CHUNK * ROW, samples_per_epoch=24_000
    )
    assert sum(map(len, loader)) == 24_000
    assert decoded.total() <= limit * 24_000 / CHUNK


def test_a_short_epoch_mixes_as_widely_as_it_says(large, decoded):
    memory = 300 * CHUNK * ROW
    loader = ChunkLoader(
        large, 64, "chunks", seed=0, keys="x", memory=memory, samples_per_epoch=384
    )
    chunks = torch.stack(list(loader))[..., 0] // CHUNK
    assert np.mean([len(batch.unique()) for batch in chunks]) >= 32
    assert f"over {len(chunks.unique())} open chunks" in repr(loader)
    assert set(decoded.values()) == {1}


def test_data_that_fits_is_decoded_once_for_all_epochs(ragged, decoded):
    loader = ChunkLoader(ragged, 32, True, memory=192 * CHUNK * (2 * ROW + 4))
    assert "shuffled exactly" in repr(loader)
    assert len(list(loader) + list(loader)) == 2 * len(loader)
    assert set(decoded.values()) == {1}


def test_a_validation_split_needs_room_for_its_own_rows_only(ragged):
    _, validation = ChunkDataset(ragged, "cam0").split(0.1, seed=3)
    loader = ChunkLoader(validation, 32, True, memory=60 * CHUNK * ROW)
    assert "shuffled exactly, each chunk decoded once for all epochs" in repr(loader)
    episodes = validation.index.episodes
    rows = [r for s, e in zip(episodes.starts, episodes.ends, strict=True) for r in range(s, e)]
    assert sorted(torch.cat(list(loader))[:, 0].tolist()) == rows


def test_one_row_chunks_shuffle_exactly_and_keep_what_fits(tmp_path, decoded):
    store = write_store(tmp_path / "s", {"x": numbered(3000)}, 1)
    small = ChunkLoader(store, 16, True, seed=0, keys="x", memory=1000 * ROW)
    assert list(small.sampler) == list(ChunkLoader(store, 16, True, seed=0).sampler)
    list(small)
    assert decoded.total() == 3000
    list(small)
    assert decoded.total() - 3000 < 2400


def test_batches_mix_from_first_to_last_without_stalls(large):
    loader = ChunkLoader(large, 64, "chunks", seed=0, keys="x", memory=64 * CHUNK * ROW)
    chunks = np.array(list(loader.sampler)).reshape(-1, 64) // CHUNK
    distinct = np.array([len(set(batch)) for batch in chunks])
    assert distinct.mean() >= 40
    assert np.quantile(distinct, 0.01) >= 25
    assert min(distinct[:10].mean(), distinct[-10:].mean()) >= 40
    first_needed = np.unique(chunks.ravel(), return_index=True)[1] // 64
    loads = np.convolve(np.bincount(first_needed)[2:], np.ones(5), "valid")
    assert loads.max() <= 2 * loads.mean()


def test_ranks_read_different_chunks_and_new_ones_each_epoch(large, decoded):
    def loader(rank):
        memory = 64 * CHUNK * ROW
        return ChunkLoader(
            large, 64, "chunks", seed=0, keys="x", memory=memory, rank=rank, world_size=8
        )

    rows = torch.cat([batch[:, 0] for rank in range(8) for batch in loader(rank)])
    assert sorted(rows.tolist()) == list(range(2000 * CHUNK))
    assert reads_per_chunk(decoded, "x") <= 1.01
    one = loader(3)
    first = {sample // CHUNK for sample in one.sampler}
    one.set_epoch(1)
    assert len(first & {sample // CHUNK for sample in one.sampler}) < len(first) / 4


def test_a_resumed_pass_reads_nothing_that_it_skips(large, decoded):
    def make():
        return ChunkLoader(large, 64, "chunks", seed=0, keys="x", memory=64 * CHUNK * ROW)

    first, second = make(), make()
    list(islice(first, 1100))
    second.load_state_dict(first.state_dict())
    first.close()
    decoded.clear()
    needed = {row // CHUNK for batch in second for row in batch[:, 0].tolist()}
    assert {band for _, band in decoded} == needed
    assert len(needed) < 300


@pytest.mark.usefixtures("traceable")
@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_memory_stays_within_the_budget(tmp_path, shuffle):
    store = write_store(tmp_path / "s", {"x": numbered(2400, 4096)}, 10)
    memory = 8 * 2**20
    loader = ChunkLoader(store, 4, shuffle, memory=memory)
    tracemalloc.start()
    try:
        assert sum(1 for _ in loader) == 600
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert memory / 2 < peak < 1.1 * memory + 2**20


@pytest.mark.filterwarnings("ignore:.*no chunk", "ignore:.*To be faster")
@pytest.mark.parametrize("shuffle", [True, "chunks"])
@pytest.mark.parametrize("chunk", [1, 40, 10_000])
@pytest.mark.usefixtures("traceable")
def test_a_billion_rows_need_no_table_of_rows(tmp_path, chunk, shuffle):
    write_metadata(tmp_path / "x", (10**9, 16), (chunk, 16), "<f4")
    tracemalloc.start()
    try:
        loader = ChunkLoader(tmp_path / "x", 32, shuffle, memory="64MiB")
        assert next(iter(loader)).shape == (32, 16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(loader) == 10**9 // 32
    assert peak < 120 * 2**20


def test_a_small_budget_warns_once_and_names_one_that_works(large):
    with pytest.warns(FastpipeWarning, match="too few to mix well") as caught:
        loader = ChunkLoader(large, 32, "chunks", seed=0, memory=8 * CHUNK * ROW)
        next(iter(loader))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        enough = re.search('memory="(.*?)"', str(caught[0].message))[1]
        ChunkLoader(large, 32, "chunks", seed=0, memory=enough)
        ChunkLoader(large, 32, False, memory=8 * CHUNK * ROW)


def test_a_budget_below_one_chunk_is_refused_with_one_that_works(large):
    with pytest.raises(ValueError, match="cannot hold one chunk and one sample") as caught:
        ChunkLoader(large, memory=CHUNK * ROW - 1)
    enough = re.search('memory="(.*?)"', str(caught.value))[1]
    assert next(iter(ChunkLoader(large, 100, memory=enough)))["x"][:, 0].tolist() == [*range(100)]


def test_only_a_costly_sampler_warns_and_only_once(ragged):
    dataset = ChunkDataset(ragged, "cam0")
    memory = 8 * CHUNK * ROW
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(ChunkLoader(dataset, 32, sampler=SequentialSampler(dataset), memory=memory))
        list(ChunkLoader(dataset, 32, sampler=RandomSampler(dataset)))
    loader = ChunkLoader(dataset, 32, sampler=RandomSampler(dataset), memory=memory)
    with pytest.warns(FastpipeWarning, match="decodes each chunk about .* To be faster") as caught:
        list(islice(loader, 5)), list(islice(loader, 5))
    assert len(caught) == 1


def test_indexing_in_order_decodes_each_chunk_once(ragged, decoded):
    dataset = ChunkDataset(ragged, "cam0")
    decoded.clear()
    assert [int(dataset[row][0]) for row in range(200)] == list(range(200))
    assert decoded.total() == 5


@pytest.mark.parametrize(("cam_chunk", "memory"), [(8, 2e6), (8, 1e6), (1, 1e6)])
def test_long_chunks_of_a_thin_array_spoil_neither_reads_nor_mixing(
    tmp_path, decoded, cam_chunk, memory
):
    rows = 20_000 if cam_chunk > 1 else 4000
    arrays = {"cam": numbered(rows, 250), "emb": numbered(rows, 10 if cam_chunk > 1 else 50)}
    chunks = {"cam": cam_chunk, "emb": rows // 10}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FastpipeWarning)
        loader = ChunkLoader(
            write_store(tmp_path / "s", arrays, chunks), 32, "chunks", seed=0, memory=memory
        )
    distinct = [len(set((batch["cam"][:, 0] // 8).tolist())) for batch in loader]
    sizes = {name: chunks[name] * array[0].nbytes for name, array in arrays.items()}
    read = sum(sizes[array[-3:]] * count for (array, _), count in decoded.items())
    assert read <= 1.25 * sum(array.nbytes for array in arrays.values())
    assert np.mean(distinct) >= 8


def test_a_passing_read_error_cannot_change_the_order(tmp_path, monkeypatch):
    to_zarr([{"x": b"x" * (1 + row)} for row in range(40)], tmp_path / "s")
    monkeypatch.setattr(Column, "read_band", Mock(side_effect=OSError("passing")))
    with pytest.raises(OSError, match="passing"):
        ChunkLoader(tmp_path / "s", shuffle=True)
