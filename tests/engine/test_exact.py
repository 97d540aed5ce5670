"""What an exact shuffle decodes and holds, when the data does not fit."""

import re
import tracemalloc
import warnings
from itertools import islice

import numcodecs
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset, WeightedRandomSampler

from fastpipe import ChunkDataset, ChunkLoader, DataLoader, FastpipeWarning
from fastpipe.engine import budget
from fastpipe.engine.row_cache import RowCache
from fastpipe.formats.zarr.array import ZarrArray
from fastpipe.loaders.samplers import fixes_its_epoch
from fastpipe.native import calls
from fastpipe.support import spare_memory
from tests.datasets.stores import numbered, write_metadata, write_store
from tests.formats.helpers import write_v2

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
ROWS, ROW_BYTES = 6000, 256
DATA = numbered(ROWS)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    return {rows: write_store(folder / str(rows), {"x": DATA}, rows) for rows in (1, 4, 40, 200)}


def epoch(loader, decoded, chunk):
    """The decodings of each chunk, with every value checked."""
    order = list(loader.sampler)
    decoded.clear()
    assert np.array_equal(torch.cat([batch["x"] for batch in loader]), DATA[order])
    return decoded.total() * chunk / ROWS


@pytest.mark.parametrize(
    ("chunk", "share", "most"),
    [(40, 3, 1.75), (40, 6, 3.5), (200, 3, 2.4), (4, 3, 1.2), (1, 3, 0.7)],
)
def test_later_epochs_decode_about_the_data_over_twice_the_memory(
    stores, decoded, chunk, share, most
):
    loader = ChunkLoader(
        stores[chunk], 16, True, seed=0, memory=ROWS * ROW_BYTES // share, threads=2
    )
    first, *later = (epoch(loader, decoded, chunk) for _ in range(4))
    assert first < most + 1 and np.mean(later) < most
    said = float(re.search(r"about ([\d.]+) time", repr(loader))[1])
    assert said == pytest.approx(np.mean(later), rel=0.25)


def test_an_epoch_that_was_not_foreseen_is_still_right_and_cheap(stores, decoded):
    loader = ChunkLoader(stores[40], 16, True, seed=0, memory=ROWS * ROW_BYTES // 3)
    for number in (0, 7, 7, 2):
        loader.set_epoch(number)
        assert epoch(loader, decoded, 40) < 2.9
        list(islice(loader, 50))


def test_the_order_depends_on_neither_memory_nor_chunks_nor_threads(stores):
    expected = list(ChunkLoader(stores[1], 16, True, seed=5).sampler)
    for chunk, threads in [(4, 0), (40, 1), (200, 3)]:
        loader = ChunkLoader(stores[chunk], 16, True, seed=5, memory="512KiB", threads=threads)
        assert torch.cat([batch["x"][:, 0] for batch in loader]).tolist() == expected


def test_samplers_and_unordered_subsets_are_served_as_well(stores, decoded):
    dataset, memory = ChunkDataset(stores[40]), ROWS * ROW_BYTES // 3
    drawn = list(WeightedRandomSampler(torch.rand(ROWS) + 0.1, ROWS))
    assert epoch(ChunkLoader(dataset, 16, sampler=drawn, memory=memory), decoded, 40) < 2.8
    decoded.clear()
    batches = list(ChunkLoader(Subset(dataset, drawn), 16, memory=memory))
    assert np.array_equal(torch.cat([batch["x"] for batch in batches]), DATA[drawn])
    assert decoded.total() * 40 / ROWS < 2.8


class Adaptive:
    """Yields as it goes, as prioritised replay does."""

    drawn = 0

    def __iter__(self):
        for self.drawn, sample in enumerate(np.random.default_rng(0).permutation(ROWS)):
            yield sample


class AdaptiveExpression(Adaptive):
    """The same, though its `__iter__` has no `yield`."""

    picks = Adaptive.__iter__

    def __iter__(self):
        return (sample for sample in self.picks())


def passing_on(method, inner=None):
    return type("Own", (), {"__iter__": method, "picks": Adaptive.__iter__, "inner": inner})()


@pytest.mark.parametrize(
    ("sampler", "is_fixed"),
    [
        (passing_on(lambda self: iter(self.picks())), False),
        (passing_on(lambda self: iter(self.pick() for _ in range(9))), False),
        (passing_on(lambda self: iter(self.inner), Adaptive()), False),
        (passing_on(lambda self: iter(self.inner), iter([1, 2])), False),
        (passing_on(lambda self: iter(self.inner), torch.utils.data.RandomSampler([0])), True),
        (passing_on(lambda self: iter([n for n in self.inner if n]), [1, 2]), True),
        (passing_on(lambda self: iter(self.inner.tolist()), torch.arange(9)), True),
    ],
)
def test_iter_does_not_hide_a_sampler_that_chooses_as_it_goes(sampler, is_fixed):
    assert fixes_its_epoch(sampler) == is_fixed


@pytest.mark.parametrize(
    ("kind", "adaptive"),
    [(ChunkLoader, Adaptive), (DataLoader, Adaptive), (ChunkLoader, AdaptiveExpression)],
)
def test_a_sampler_that_may_follow_the_training_is_not_run_ahead_unless_allowed(
    stores, kind, adaptive
):
    def lead(**options):
        sampler = adaptive()
        loader = kind(
            ChunkDataset(stores[40]), 4, sampler=sampler, memory=DATA.nbytes // 2, **options
        )
        rows = [(batch["x"][:, 0], sampler.drawn - 4 * at) for at, batch in enumerate(loader)]
        assert torch.cat([own for own, _ in rows]).tolist() == list(Adaptive())
        return max(ahead for _, ahead in rows)

    with pytest.warns(FastpipeWarning, match="draw_ahead=True"):
        assert lead() < 600
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FastpipeWarning)
        assert lead(draw_ahead=True) > 2000


def test_a_batch_too_long_for_the_table_of_uses_is_refused(tmp_path):
    write_metadata(tmp_path / "x", (2**50,), (2**20,), "<f4")
    with warnings.catch_warnings(), pytest.raises(ValueError, match="at most 2,047 samples"):
        warnings.simplefilter("ignore", FastpipeWarning)
        next(iter(ChunkLoader(tmp_path / "x", 3000, memory="16MiB")))


@pytest.mark.skipif(calls.core is None, reason="needs the native core")
def test_blosc_blocks_are_counted_in_each_chunk_of_a_row(tmp_path):
    data = np.random.default_rng(0).integers(0, 9, (600, 16384), "u1")
    write_v2(tmp_path, data, (100, 2048), numcodecs.Blosc(blocksize=65536))
    assert ChunkLoader(tmp_path, 4, True, memory=data.nbytes // 3)._budget.retained


@pytest.mark.skipif(calls.core is None, reason="needs the native core")
def test_a_full_decoded_dir_leaves_rows_to_be_read_from_their_source(stores, tmp_path, monkeypatch):
    bands, new_band = [], ZarrArray.new_band
    monkeypatch.setattr(ZarrArray, "new_band", lambda *a: bands.append(a[1]) or new_band(*a))
    options = {"memory": DATA.nbytes // 3, "decoded_dir": tmp_path, "cache_size": 30_000}
    loader = ChunkLoader(stores[40], 16, True, threads=0, **options)
    assert np.array_equal(DATA[list(loader.sampler)], torch.cat([b["x"] for b in loader]))
    assert len(bands) == 3  # two that fit, and the one that showed it to be full


def test_a_rank_may_be_given_before_its_group_exists(stores):
    with pytest.raises(ValueError, match="rank 1 is not below"):
        len(loader := ChunkLoader(stores[40], 16, True, rank=1))
    assert loader.batch_size == 16


def test_the_memories_of_ranks_add_up(stores, decoded):
    settings = {"seed": 0, "memory": ROWS * ROW_BYTES // 4, "world_size": 5}
    loaders = [ChunkLoader(stores[4], 16, True, rank=rank, **settings) for rank in range(5)]
    assert sum(epoch(loader, decoded, 4) for loader in loaders) < 1.1


def test_many_decodings_are_warned_of_once_with_a_memory_that_helps(stores):
    with pytest.warns(FastpipeWarning, match='about \\d+ times.*decoded_dir=.*"chunks"') as caught:
        next(iter(ChunkLoader(stores[40], 16, True, memory="32KiB")))
    assert len(caught) == 1
    ChunkLoader(stores[40], 16, True, memory=re.search('memory="(.*?)"', str(caught[0].message))[1])


@pytest.mark.skipif(calls.core is None, reason="needs the native core")
@pytest.mark.parametrize("kind", ["npy", "raw zarr", "decoded_dir"])
def test_rows_that_cost_no_decoding_are_read_singly_and_a_window_at_once(
    tmp_path, monkeypatch, kind
):
    tokens, options = np.arange(2_000_000, dtype="i4"), {}
    source = tmp_path / "x.npy"
    if kind == "npy":
        np.save(source, tokens)
    else:
        source = write_v2(
            tmp_path / "x", tokens, (50_000,), numcodecs.GZip(1) if kind == "decoded_dir" else None
        )
        options = {"decoded_dir": tmp_path / "kept"} if kind == "decoded_dir" else {}
    loader = ChunkLoader(
        source, 50, True, seed=0, windows={"*": range(1025)}, memory="1MiB", threads=0, **options
    )
    assert "read singly" in repr(loader)
    list(islice(loader, 8))
    order, before = np.array(list(islice(loader.sampler, 200))), psutil.Process().io_counters()
    assert np.array_equal(torch.cat(list(islice(loader, 4))), order[:, None] + np.arange(1025))
    after = psutil.Process().io_counters()
    assert after.read_chars - before.read_chars < 200 * 4100 * (6 if options else 1.1)
    assert after.read_count - before.read_count < 200 * 1.4


def test_a_decoded_dir_that_fills_up_gives_way_to_the_cache(stores, tmp_path, monkeypatch, decoded):
    monkeypatch.setattr("fastpipe.stores.cache.disk_cache.DiskCache._reserve", lambda *_: False)
    options = {"memory": ROWS * ROW_BYTES // 3, "decoded_dir": tmp_path}
    assert epoch(ChunkLoader(stores[40], 16, True, **options), decoded, 40) < 4


@pytest.mark.usefixtures("traceable")
@pytest.mark.parametrize("shuffle", [True, False, "chunks"])
@pytest.mark.parametrize("path", ["core", "Python"])
def test_a_band_larger_than_memory_is_read_a_chunk_at_a_time(tmp_path, monkeypatch, shuffle, path):
    if path == "Python":
        monkeypatch.setattr(calls, "core", None)
    data = numbered(512, 8192)  # one band of 16 MiB
    write_v2(tmp_path, data, (512, 256), numcodecs.Zstd())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FastpipeWarning)
        loader = ChunkLoader(tmp_path, 8, shuffle, seed=0, memory="6MiB")
    order = iter(list(loader.sampler))
    tracemalloc.start()
    try:
        assert all((row == next(order)).all() for batch in loader for row in batch.numpy())
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert next(order, None) is None


@pytest.fixture
def small_machine(monkeypatch, tmp_path):
    """A default of a quarter of the data, and a machine that can spare twice the data."""
    for module in (budget, spare_memory):
        monkeypatch.setattr(module, "DEFAULT_MEMORY", DATA.nbytes // 4)
    monkeypatch.setattr(spare_memory, "_machine_memory", lambda: 4 * DATA.nbytes)
    monkeypatch.setattr(spare_memory.tempfile, "tempdir", str(tmp_path))


@pytest.mark.usefixtures("small_machine")
def test_default_memory_grows_by_a_quarter_of_the_machine_among_all_loaders(stores):
    def memory_of(loader):
        next(iter(loader))
        return loader._budget.memory / DATA.nbytes

    loaders = [ChunkLoader(stores[40], 16, True) for _ in range(3)]
    assert list(map(memory_of, loaders)) == [1, 0.5, 0.25]
    loaders[0].close(), loaders[2].close()
    assert memory_of(loaders[2]) == 1
    assert memory_of(ChunkLoader(stores[40], 16, True, memory=DATA.nbytes // 4)) == 0.25


@pytest.mark.usefixtures("small_machine")
def test_claims_count_across_processes_and_ranks(tmp_path, monkeypatch):
    spare_memory.SpareMemory(0)
    (folder,) = tmp_path.iterdir()
    (folder / f"{psutil.Process().ppid()}-{DATA.nbytes // 4}-1.claim").touch()
    (folder / f"{2**22 + 7}-{DATA.nbytes}-1.claim").touch()  # of a process that has ended
    assert spare_memory.SpareMemory(10**9).nbytes == DATA.nbytes * 3 // 4
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert spare_memory.SpareMemory(10**9).nbytes == DATA.nbytes // 4


def test_folders_that_cannot_serve_are_told_of(stores, tmp_path):
    with pytest.warns(FastpipeWarning, match="cache_dir has no effect"):
        ChunkLoader(stores[40], cache_dir=tmp_path)
    np.save(tmp_path / "x.npy", DATA)
    with pytest.warns(FastpipeWarning, match="decoded_dir has no effect"):
        ChunkLoader(tmp_path / "x.npy", decoded_dir=tmp_path / "kept")


@pytest.mark.parametrize(
    ("shuffle", "offsets", "threads"),
    [(True, [0], 1), (True, [0], 3), (True, [-2, 0], 2), ("chunks", [0], 2)],
)
def test_a_slot_used_twice_in_one_plan_waits_for_its_first_reader(
    stores, monkeypatch, shuffle, offsets, threads
):
    waits, prepare = [], RowCache.prepare

    def noting_waits(cache, batches, situation):
        def place():
            placement = call()
            waits.append(placement.free_at.max(initial=0) > batches.times.start)
            return placement

        return (call := prepare(cache, batches, situation)) and place

    monkeypatch.setattr(RowCache, "prepare", noting_waits)
    settings = {"windows": {"x": offsets}, "pad": True, "memory": ROWS * ROW_BYTES // 2 - 4096}
    loader = ChunkLoader(stores[40], 24, shuffle, seed=0, threads=threads, **settings)
    list(islice(loader, 70))  # what it planned and never started must not count as read
    rows = np.clip(np.array(list(loader.sampler))[:, None] + offsets, 0, ROWS - 1)
    assert np.array_equal(torch.cat([batch["x"] for batch in loader]), DATA[rows])
    assert any(waits)
