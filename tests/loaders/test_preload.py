import json
import multiprocessing
import os
import pickle
import threading
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

from fastpipe import GPUPrefetcher, PreloadedDataset, PreloadedLoader
from fastpipe.datasets.bulk import SampleReader, workers
from fastpipe.device import memory
from fastpipe.loaders.preloaded import filling, table
from tests.device.simulator import SimulatedDevice
from tests.device.support import assert_same, installed

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
Pair = namedtuple("Pair", "left right")


class Made(Dataset):
    def __init__(self, make, length=10):
        self.make, self.length, self.reads = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


def on_cpu(data, batch_size=4, **options):
    return PreloadedLoader(data, batch_size, device="cpu", **options)


@pytest.fixture(params=["here", "processes", "threads"])
def num_workers(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(workers, "can_fork", lambda: False)
    return 0 if request.param == "here" else 2


def test_batches_equal_a_dataloaders(num_workers):
    def make(i):
        extras = {"name": f"n{i}", "raw": b"%d" % i, "pair": Pair(i / 3, i % 2 == 0)}
        return torch.full((2, 3), i / 7), i, extras, np.float32(i), [i, -i], torch.tensor(np.nan)

    loader = on_cpu(Made(make, 300), 64, num_workers=num_workers)
    assert_same(list(loader), list(DataLoader(Made(make, 300), 64)))
    assert (len(loader), len(loader.dataset), loader.batch_size) == (5, 300, 64)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint16", "uint32", "uint64", "bfloat16", "float8_e5m2", "complex128"],
)
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_every_dtype_is_kept(dtype, shape):
    data = torch.arange(5).view(5, *[1] * len(shape)).expand(5, *shape).to(getattr(torch, dtype))
    loader = on_cpu(Made(lambda i: (data[i], i), 5), 5, shuffle=True)
    ((values, order),) = loader
    assert values.dtype == data.dtype
    assert values.tolist() == [data[i].tolist() for i in order]


def test_takes_tensors_arrays_and_lists(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6, dtype=">u2").reshape(3, 2))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    (batch,) = on_cpu({"x": mapped, "more": (np.array(["a", "b", "c"]), [7, 8, 9])})
    assert batch["x"].dtype == torch.uint16 and batch["x"].tolist() == mapped.tolist()
    assert_same(batch["more"], [["a", "b", "c"], torch.tensor([7, 8, 9])])
    assert_same(list(on_cpu(torch.arange(6)[::2])), [torch.tensor([0, 2, 4])])
    subset = Subset(Subset(TensorDataset(torch.arange(9)), [8, 1, 4]), [2, 0])
    assert_same(list(on_cpu(subset)), [[torch.tensor([4, 8])]])


def test_pil_images_become_uint8_tensors():
    pillow = pytest.importorskip("PIL.Image")
    colour, bilevel = PreloadedDataset(
        Made(lambda i: (pillow.new("RGB", (4, 2), (i, 0, 9)), pillow.new("1", (4, 2), 1))), "cpu"
    )[3]
    assert_same(colour, torch.tensor([3, 0, 9], dtype=torch.uint8).expand(2, 4, 3))
    assert_same(bilevel, torch.full((2, 4), 255, dtype=torch.uint8))


def test_a_subset_of_preloaded_data_may_change_between_passes():
    subset = Subset(PreloadedDataset(torch.arange(20), "cpu"), [0, 1, 2])
    loader = on_cpu(subset)
    subset.indices[1] = 11
    assert next(iter(loader)).tolist() == [0, 11, 2]
    subset.indices.append(3)
    with pytest.raises(ValueError, match="now has 4"):
        list(loader)


def test_a_dataset_may_reuse_its_buffer_even_behind_a_subset():
    buffer = torch.zeros(1)
    (batch,) = on_cpu(Subset(Made(buffer.fill_), range(4)))
    assert batch.flatten().tolist() == [0, 1, 2, 3]


def test_workers_do_not_share_a_file_that_is_opened_on_first_use(tmp_path, num_workers):
    (tmp_path / "bytes").write_bytes(bytes(range(256)))

    class Lazy(Made):
        file = None

        def __getitem__(self, index):
            if self.file is None:
                self.file, self.owner = open(tmp_path / "bytes", "rb", 0), whoami()  # noqa: SIM115
            assert self.owner == whoami()
            self.file.seek(index % 256)
            return self.file.read(1)[0]

        def __del__(self):
            if self.file:
                self.file.close()

    def whoami():
        return os.getpid(), threading.get_ident()

    (batch,) = on_cpu(Subset(Lazy(None, 600), range(600)), 600, num_workers=num_workers)
    assert batch.tolist() == [i % 256 for i in range(600)]


@pytest.mark.skipif(not workers.can_fork(), reason="needs fork")
def test_a_dataset_that_uses_a_gpu_is_read_by_threads():
    parent = os.getpid()

    def make(i):
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return i

    assert PreloadedDataset(Made(make), "cpu", num_workers=2)[7] == 7


def test_a_reader_starts_where_it_is_told():
    source = Made(lambda i: i)
    assert [x.tolist() for x in SampleReader(source).batches(2, start=7)] == [[7, 8], [9]]
    assert source.reads == 1 + 3


def test_one_transform_runs_once_and_the_other_on_every_pass():
    source, seen = torch.arange(300.0), []

    def once(batch):
        seen.extend(batch.tolist())
        return {"x": batch.mul_(2).to(torch.int16)}

    dataset = PreloadedDataset(source, "cpu", transform=once)
    loader = PreloadedLoader(dataset, 300, transform=lambda batch: batch["x"].add_(1))
    for _ in range(2):
        assert_same(list(loader), [torch.arange(1, 600, 2, dtype=torch.int16)])
    assert seen == source.tolist() == list(range(300))
    assert loader.dataset is dataset and dataset.nbytes == 600


def test_changing_a_batch_or_a_sample_changes_nothing_else():
    loader = on_cpu(Made(lambda i: {"x": torch.ones(2), "words": ["a", "b"]}), 10)
    (batch,) = loader
    batch["x"].zero_(), batch["words"][0].clear(), loader.dataset[0]["x"].zero_()
    assert_same(list(loader), [{"x": torch.ones(10, 2), "words": [["a", "b"]] * 10}])


def test_tensors_on_the_device_and_random_splits_are_not_copied(monkeypatch):
    monkeypatch.setattr(filling, "free_memory", lambda device: 0)
    whole = PreloadedDataset((torch.arange(10),), "cpu")
    train, _ = random_split(whole, [7, 3], torch.Generator().manual_seed(0))
    assert [x.tolist() for (x,) in PreloadedLoader(train, 7)] == [train.indices]
    assert PreloadedDataset(Subset(train, [-1]))[0][0] == train.indices[-1]
    with pytest.raises(MemoryError):
        PreloadedLoader(whole, device="meta")


def test_works_as_a_plain_dataset_and_pickles():
    source = Made(lambda i: (torch.tensor([i]), str(i)))
    source.classes = ["cat"]
    dataset = pickle.loads(pickle.dumps(PreloadedDataset(source, "cpu")))
    assert_same(list(DataLoader(dataset, 4)), list(DataLoader(source, 4)))
    assert dataset[-1] == (torch.tensor([9]), "9") and dataset.classes == ["cat"]
    with pytest.raises(IndexError, match="10"):
        dataset[10]


def test_a_batch_is_one_gather_per_key():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            calls.append(str(operation))
            return operation(*args, **kwargs or {})

    calls = []
    batches = iter(PreloadedLoader((np.ones((64, 3)), np.arange(64)), 8, True, device="meta"))
    next(batches)
    with Log():
        assert next(batches)[0].is_meta
    assert calls == ["aten.index_select.default"] * 2


def test_row_numbers_reach_a_gpu_without_blocking_the_host():
    with installed(SimulatedDevice()) as gpu:
        plan = table._WindowRows(np.arange(6), None, [0, 4, 6], torch.device("meta"))
        seen = [gpu.read_later(rows) for rows in plan.indices]
    gpu.finish()
    assert [rows.tolist() for rows in seen] == [[0, 1, 2, 3], [4, 5]]
    assert (gpu.copies, gpu.faults, gpu.synchronizing_threads) == (1, [], set())


def test_a_prefetcher_gets_host_batches_gathered_straight_into_pinned_memory():
    loader = on_cpu((np.arange(20, dtype=np.uint16),))
    with installed(SimulatedDevice()) as gpu:
        seen = [gpu.read_later(x) for (x,) in GPUPrefetcher(loader)]
    gpu.finish()
    assert [n for x in seen for n in x.tolist()] == list(range(20))
    assert (gpu.pins, gpu.copies, gpu.faults) == (0, 5, [])


def test_too_large_is_refused_early_with_both_numbers(monkeypatch):
    monkeypatch.setattr(filling, "free_memory", lambda device: 3 * 2**30)
    source = Made(lambda i: torch.zeros(256), 2**30)
    with pytest.raises(MemoryError, match=r"1\.0 TiB.*3\.0 GiB.*ChunkLoader.*to_zarr"):
        PreloadedDataset(source, "cpu")
    assert source.reads < 300


def test_the_size_that_counts_is_the_one_after_the_transform(monkeypatch):
    monkeypatch.setattr(filling, "free_memory", lambda device: 100)
    small = PreloadedDataset(np.ones((10, 99), "f4"), "cpu", transform=lambda x: x.sum(1))
    assert small[0] == 99


@pytest.mark.parametrize("group", ["", "slurm/job"], ids=["a container's", "a job's"])
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, group):
    (tmp_path / group).mkdir(parents=True, exist_ok=True)
    (tmp_path / group / "memory.max").write_text("5000\n")
    (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3000\n")
    (tmp_path / "own").write_text(f"0::/{group}/task\n" if group else "0::/\n")
    monkeypatch.setattr("fastpipe.support.cgroups._CGROUPS", tmp_path)
    monkeypatch.setattr("fastpipe.support.cgroups._OWN_CGROUPS", tmp_path / "own")
    assert memory.free_memory(torch.device("cpu")) == 4000


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        ({"x": torch.ones(1)}, ValueError, r"dataset\[7\]\['x'\] has shape \(1,\).* has \(2,\)"),
        ({"x": torch.ones(2).long()}, ValueError, r"dataset\[7\].*int64.*float32"),
        ({"y": torch.ones(2)}, ValueError, r"dataset\[7\]\['y'\]"),
        ({"x": None}, TypeError, r"dataset\[7\]\['x'\] is a NoneType"),
    ],
)
def test_an_odd_sample_is_named(odd, error, message):
    with pytest.raises(error, match=message):
        PreloadedDataset(Made(lambda i: odd if i == 7 else {"x": torch.ones(2)}), "cpu")


def test_an_error_in_a_worker_keeps_its_type_and_ends_the_workers(num_workers):
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError):
        PreloadedDataset(Made(lambda i: 1 / (i - 301), 400), "cpu", num_workers=num_workers)
    assert set(multiprocessing.active_children()) <= before


def test_random_augmentation_is_refused_unless_allowed(num_workers):
    torch.manual_seed(0)
    flipping = Made(
        lambda i: (i, torch.arange(2).flip(0) if torch.rand(()) < 0.5 else torch.arange(2))
    )
    with pytest.raises(ValueError, match=r"\]\[1\] differs.*transform.*allow_random"):
        PreloadedDataset(flipping, "cpu", num_workers=num_workers)
    assert PreloadedDataset(flipping, "cpu", allow_random=True)[3][0] == 3


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        (iter([1]), {}, TypeError, "__getitem__"),
        (b"robot.zarr", {}, TypeError, "ChunkDataset"),
        ("robot.zarr", {}, FileNotFoundError, "no store at"),
        (DataLoader([1]), {}, TypeError, r"\.dataset"),
        ((np.ones(2), np.ones(3)), {}, ValueError, r"data\[0\] has 2, data\[1\] has 3"),
        ({"x": 3}, {}, TypeError, r"data\['x'\]"),
        (np.zeros(2, "M8[s]"), {}, TypeError, "datetime64"),
        (np.ones(3), {"transform": lambda x: x[:1]}, ValueError, "one row for each sample"),
        (np.ones(3), {"transform": lambda x: None}, ValueError, "is None"),
        (np.ones(300), {"transform": lambda x: x + x[:, None]}, ValueError, "samples 256 to 299"),
        (np.ones(3), {"num_workers": -1}, ValueError, "num_workers"),
    ],
)
def test_bad_input(data, options, error, message):
    with pytest.raises(error, match=message):
        PreloadedDataset(data, "cpu", **options)


def test_a_wrong_loader_argument_is_refused_before_the_load():
    source = Made(int)
    with pytest.raises(TypeError, match="num_workers"):
        on_cpu(source, num_worker=2)
    assert source.reads == 0


def test_doubles_are_preloaded_as_singles_where_the_device_has_none(monkeypatch):
    monkeypatch.setattr("fastpipe.batches.tensors._WITHOUT_DOUBLES", {"meta"})
    for source in (np.ones(4), PreloadedDataset(np.ones(4), "cpu")):
        assert PreloadedDataset(source, "meta")[0].dtype == torch.float32


def test_data_on_a_device_explains_workers():
    dataset = PreloadedDataset(np.ones(4), "meta")
    batches = iter(DataLoader(dataset, num_workers=1))
    with pytest.raises(RuntimeError, match=r"num_workers.*PreloadedLoader"):
        next(batches)
    batches._shutdown_workers()
    batches = iter(DataLoader(Subset(dataset, [0, 1])))
    assert next(batches).is_meta


def test_a_saved_state_of_version_1_resumes_and_other_data_is_refused():
    saved = json.loads((Path(__file__).parent / "fixtures/preloaded_state_v1.json").read_text())
    loader = on_cpu({"x": np.arange(10, dtype=np.int64)}, shuffle=True, seed=5)
    loader.load_state_dict(saved["state"])
    assert [batch["x"].tolist() for batch in loader] == saved["rest"]
    with pytest.raises(ValueError, match="dtypes"):
        on_cpu({"x": np.ones(10)}, shuffle=True, seed=5).load_state_dict(saved["state"])


def test_large_host_batches_that_are_kept_are_never_reused():
    data = torch.arange(6, dtype=torch.uint8)[:, None].repeat(1, 2**21)
    loader = on_cpu(data, 2)
    kept = [batch[:, :1] for batch in loader]
    for batch in loader:
        batch.zero_()
    assert torch.cat(kept).flatten().tolist() == list(range(6))


def test_peak_memory_stays_near_one_copy():
    process, resident = psutil.Process(), []

    def make(i):
        resident.append(process.memory_info().rss)
        return np.full(2**19, i % 256, np.uint8)

    dataset = PreloadedDataset(Made(make, 512), "cpu")
    assert max(*resident, process.memory_info().rss) - resident[0] < 1.25 * dataset.nbytes


def test_a_cloud_path_in_a_list_of_samples_is_not_downloaded():
    class CloudPath:
        def __str__(self):
            return "s3://bucket/cat.jpg"

        def __fspath__(self):
            raise AssertionError("cloudpathlib downloads the file here")

    assert next(iter(PreloadedLoader([CloudPath()] * 2, 2))) == ["s3://bucket/cat.jpg"] * 2
