import numpy as np
import pytest
import torch

from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    GPUPrefetcher,
    PreloadedDataset,
    PreloadedLoader,
    to_zarr,
)
from fastpipe.batches.tensors import tensors_in
from fastpipe.loaders.preloaded import table
from tests.device.simulator import SimulatedDevice
from tests.device.support import assert_same, installed

ENDS = [60, 130, 300]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("preload") / "rows.zarr"
    rows = np.arange(300)
    data = {
        "depth": (rows[:, None, None] * 200 + np.arange(6).reshape(2, 3)).astype(np.uint16),
        "action": (rows[:, None] + [0.25, 0.5]).astype(np.float32),
        "done": rows % 3 == 0,
        "jpeg": [b"frame %d" % row for row in rows],
    }
    to_zarr(data, path)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": "action", "windows": {"action": range(50)}},
        {"keys": ("jpeg", ("depth", "done")), "windows": {"jpeg": [-1, 0]}},
        {"keys": ("jpeg",)},
        {"windows": {"action": range(50), "d*": [-2, 0]}, "pad": True, "with_index": True},
        {"windows": {"*": [-4, 0, 4]}, "pad": True, "pad_mode": "zeros", "with_index": True},
        {"windows": {"action": [-6, -3, 0]}, "pad": (8, 2), "pad_mode": "stride"},
        {"windows": {"action": [0, 1]}, "pad": (3, 3), "pad_mode": "zeros"},
        {
            "keys": {"obs": {"past": "action"}, "act": "action"},
            "windows": {"past": [-1]},
            "pad": True,
        },
    ],
    ids=str,
)
def test_batches_equal_the_streaming_loaders(store, options, monkeypatch):
    monkeypatch.setattr(table, "_MOST_ROWS_PLANNED", 500)
    dataset = ChunkDataset(store, episodes=ENDS, **options).select_episodes([0, 2])
    preloaded = PreloadedLoader(dataset, 32, shuffle=True, seed=0, device="cpu")
    assert_same(list(preloaded), list(ChunkLoader(dataset, 32, shuffle=True, seed=0)))
    assert_same(preloaded.dataset[-1], dataset[-1])


def test_windows_and_repeated_arrays_cost_no_memory(store):
    keys, windows = {"past": "action", "next": "action"}, {"past": [-1, 0], "next": range(50)}
    preloaded = PreloadedDataset(ChunkDataset(store, keys, windows=windows), "cpu")
    assert preloaded.nbytes == 300 * 2 * 4


def test_a_transform_sees_rows_and_the_windows_come_afterwards(store):
    def transform(rows):
        assert rows["action"].ndim == 2
        return {
            "action": rows["action"] * 2,
            "action_sum": rows["action"].sum(1),
            "n": rows["done"],
        }

    dataset = ChunkDataset(store, episodes=ENDS, windows={"act*": range(3)}, pad=True)
    sample, plain = PreloadedDataset(dataset, "cpu", transform=transform)[58], dataset[58]
    mask = torch.tensor([False, False, True])
    expected = {"action": plain["action"] * 2, "action_is_pad": mask}
    expected |= {"action_sum": plain["action"].sum(1), "action_sum_is_pad": mask}
    assert_same(sample, {**expected, "n": plain["done"]})


def test_a_transform_that_drops_a_windowed_name_is_refused(store):
    dataset = ChunkDataset(store, windows={"action": range(3)})
    with pytest.raises(ValueError, match="'action'"):
        PreloadedDataset(dataset, "cpu", transform=lambda rows: {"renamed": rows["action"]})


def test_a_window_follows_a_position_only_in_a_tuple_of_the_same_length(store):
    dataset = ChunkDataset(store, ("done", "action"), windows={"action": range(3)})
    preloaded = PreloadedDataset(dataset, "cpu", transform=lambda rows: ({"x": rows[0]}, -rows[1]))
    assert_same(preloaded[5], ({"x": dataset[5][0]}, -dataset[5][1]))
    with pytest.raises(ValueError, match=r"'action'.*Return a dict"):
        PreloadedDataset(dataset, "cpu", transform=lambda rows: (rows[0], ~rows[0], rows[1]))


def test_every_rank_preloads_all_rows(store, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 1)
    preloaded = PreloadedDataset(ChunkDataset(store, "action"), "cpu")
    assert [preloaded[row][0].item() for row in (0, 299)] == [0.25, 299.25]


def test_the_chunk_loader_gathers_straight_into_pinned_memory(store):
    def loader():
        return ChunkLoader(store, 50, True, seed=0, windows={"action": range(4)}, pad=True)

    with installed(SimulatedDevice("random")) as gpu:
        seen = [[gpu.read_later(t) for t in tensors_in(b)] for b in GPUPrefetcher(loader())]
    gpu.finish()
    assert_same(seen, [tensors_in(batch) for batch in loader()])
    assert (gpu.pins, gpu.faults) == (0, [])
