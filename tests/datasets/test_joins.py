"""Joined sources mean the same by their values, or are refused."""

import numpy as np
import pytest
from torch.utils.data import Subset

from fastpipe import ChunkDataset, ChunkLoader, PreloadedLoader, StoreError
from tests.datasets.stores import write_named, write_store

pytestmark = pytest.mark.filterwarnings("error::fastpipe.FastpipeWarning")
PAIRS = {"keys": "day", "windows": {"day": [0, 1]}}


def everything(source, **arguments):
    (batch,) = ChunkLoader(source, 1000, **arguments)
    return batch


def write_grid(path, lon=(0, 90, 180.1), axes=("time", "lon"), units="m/s", level=500, member=0):
    """Each value is its own longitude, to the east."""
    attributes = {"units": units, "coordinates": "member level"}
    return write_named(
        path,
        a=(axes, np.tile(np.float32(lon) % 360, (3, 1)).round(), attributes),
        lon=(["lon"], lon),
        level=([], level, {"units": "hPa"}),
        member=([], member),
    )


def write_days(path, days, since=1):
    time = ["time"], np.array(days, float) - since, {"units": f"days since 2020-01-{since}"}
    return write_named(path, day=(["time"], np.array(days, float)), time=time)


@pytest.mark.parametrize(
    "other",
    [
        {"lon": (180.1, 90, 0)},
        {"lon": (-179.9, 0, 90)},
        {"lon": np.float32([0, 90, 180.1])},
        {"units": "m s**-1", "member": 1},
    ],
    ids=str,
)
def test_the_same_places_come_in_the_first_sources_order(tmp_path, other):
    first = write_grid(tmp_path / "first")
    dataset = ChunkDataset([first] * 9 + [write_grid(tmp_path / "other", **other), first], "a")
    assert everything(dataset).tolist() == [[0, 90, 180]] * 33
    assert dataset[28].tolist() == [0, 90, 180]


@pytest.mark.parametrize(
    ("other", "name", "message"),
    [
        ({"lon": (0, 90, 270)}, "lon", r"the lon .*180\.1.*270"),
        ({"level": 850}, "level", r"the level \[500.*850"),
        ({"units": "knots"}, "units", r"'m/s', and .* in 'knots'"),
    ],
)
def test_other_places_or_units_are_refused_in_any_source(tmp_path, other, name, message):
    first = write_grid(tmp_path / "first")
    sources = [first] * 9 + [write_grid(tmp_path / "other", **other), first]
    with pytest.raises(StoreError, match=rf"{message}.*may_differ=\['{name}'\]"):
        ChunkDataset(sources)
    for allowed in (name, ["x", name], "*"):
        assert len(ChunkDataset(sources, may_differ=allowed)) == 33


def test_what_may_differ_stays_as_it_is_stored(tmp_path):
    sources = [write_grid(tmp_path / "a"), write_grid(tmp_path / "b", (180.1, 90, 0))]
    assert ChunkDataset(sources, "a", may_differ="lon")[3].tolist() == [180, 90, 0]
    assert ChunkDataset(sources, {"b": "a"}).stats("a")["a"]["std"].tolist() == [0, 0, 0]


def test_swapped_axes_are_refused(tmp_path):
    sources = [write_grid(tmp_path / "a"), write_grid(tmp_path / "b", axes=("lon", "time"))]
    with pytest.raises(StoreError, match="has the axes"):
        ChunkDataset(sources, "a")


def test_one_episode_takes_a_globs_files_in_the_order_of_time(tmp_path):
    months = {"jan": [1, 2], "feb": [3, 4], "mar": [5]}
    listed = [write_days(tmp_path / name, days, since=days[0]) for name, days in months.items()]
    expected = [[1, 2], [2, 3], [3, 4], [4, 5]]
    for sources in (tmp_path / "*", listed):
        assert everything(sources, episodes=None, **PAIRS).tolist() == expected
    as_named = everything(tmp_path / "*", keys="day", episodes=None, may_differ="time")
    assert as_named.tolist() == everything(tmp_path / "*", keys="day").tolist() == [3, 4, 1, 2, 5]
    with pytest.raises(StoreError, match=r"feb begins no later than the end of .*mar"):
        ChunkDataset(listed[::-1], "day", episodes=None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([[1, 2], [2, 3]], "1 begins no later than"),
        ([[1, 2], [5, 6]], "1 begins only after a gap"),
        ([[1], [2], [3], [5]], "3 begins only after a gap"),
    ],
)
def test_an_episode_spans_no_overlap_and_a_window_no_gap(tmp_path, files, message):
    sources = [write_days(tmp_path / str(at), days) for at, days in enumerate(files)]
    for episodes in (None, [4]):
        with pytest.raises(StoreError, match=f"{message}.*may_differ='time'"):
            ChunkDataset(sources, episodes=episodes, **PAIRS)
    assert len(ChunkDataset(sources, episodes=None, may_differ="time", **PAIRS)) == 3
    assert len(ChunkDataset(sources, "day", episodes=None if "gap" in message else "auto")) == 4


def test_windows_need_one_time_step(tmp_path):
    daily, weekly = write_days(tmp_path / "a", [1, 2, 3]), write_days(tmp_path / "b", [1, 8, 15])
    with pytest.raises(StoreError, match=r"86400 seconds between rows.*604800.*\['time'\]"):
        ChunkDataset([daily, weekly], **PAIRS)
    assert len(ChunkDataset([daily, weekly])) == 6
    assert len(ChunkDataset([daily, write_days(tmp_path / "uneven", [1, 8, 9])], **PAIRS)) == 4


@pytest.fixture
def recording(tmp_path):
    pytest.importorskip("av"), pytest.importorskip("pyarrow")
    from tests.formats import lerobot_sets

    def write(name, joints=("lift", "grip"), tasks=("pick", "place"), fps=30):
        def change(info):
            info["fps"], info["features"]["action"]["names"] = fps, joints
            del info["features"][lerobot_sets.CAMERA]

        root = lerobot_sets.write_dataset(tmp_path / name, "v2.1", (2, 2), "images")
        lerobot_sets.change_info(root, change)
        rows = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
        lerobot_sets.write_lines(root / "meta/tasks.jsonl", rows)
        rows = [{"episode_index": n, "length": 2, "tasks": [task]} for n, task in enumerate(tasks)]
        lerobot_sets.write_lines(root / "meta/episodes.jsonl", rows)
        return root

    return write


def test_joints_are_matched_by_name(recording):
    first = recording("a")
    for at, joints in enumerate([("grip", "lift"), {"motors": ["grip", "lift"]}]):
        actions = everything([first, recording(str(at), joints)], keys="action")
        assert actions[4:].tolist() == actions[:4].flip(1).tolist()
    sources = [first, recording("b", ("lift", "twist"))]
    with pytest.raises(StoreError, match=r"'grip'.*'twist'.*may_differ=\['names'\]"):
        ChunkDataset(sources)
    assert len(ChunkDataset(sources, may_differ="names")) == len(ChunkDataset(sources, "task")) == 8


def test_each_task_has_one_number(recording):
    tasks = [("pick", "place"), ("place", "pour"), ("stir", "pick")]
    sources = [recording(own[0], tasks=own) for own in tasks]
    batch = everything(sources)
    assert batch["task"][::2] == [task for own in tasks for task in own]
    assert batch["task_index"][::2].tolist() == [0, 1, 1, 2, 3, 0]
    assert everything(sources, keys="task_index", may_differ="task_index").max() == 1


def test_windows_need_one_frame_rate(recording):
    sources, windows = [recording("a"), recording("b", fps=10)], {"action": [0, 1]}
    with pytest.raises(StoreError, match=r"30 rows a second.*10.*may_differ=\['fps'\]"):
        ChunkDataset(sources, windows=windows)
    assert len(ChunkDataset(sources)) == 8
    assert len(ChunkDataset(sources, windows=windows, may_differ="fps")) == 4


@pytest.mark.parametrize("kind", [ChunkLoader, PreloadedLoader])
def test_an_earlier_releases_state_fits_only_the_samples_that_it_had(tmp_path, kind):
    gaps = write_named(tmp_path / "gaps", a=(["time"], [1.0, -9], {"_FillValue": -9}))
    grids = [write_grid(tmp_path / "a"), write_grid(tmp_path / "b", (180.1, 90, 0))]
    store = write_store(tmp_path / "s", {"x": np.arange(10)}, 10, np.arange(10) + 1)
    rows, mixture = ChunkDataset(store, episodes=None), [store, store]
    for before, now, step in [
        (ChunkDataset(gaps, decode_cf=False), ChunkDataset(gaps), "decode_cf=False"),
        (ChunkDataset(gaps, decode_cf=True), Subset(ChunkDataset(gaps), [0, 1]), "decode_cf=False"),
        (ChunkDataset(grids, may_differ="*"), ChunkDataset(grids), "may_differ="),
        (rows.split(0.2)[0], rows.split(0.2, seed=1)[0], "seed=None"),
        (ChunkDataset([mixture]).split(0.2)[0], ChunkDataset(mixture).split(0.2)[0], "nested list"),
    ]:
        state = kind(before).state_dict()
        assert state["fingerprint"].pop("adjustments") == []
        state |= {"version": 1, "algorithm": 2, "legs": state.pop("taken"), "recipe": None}
        kind(before).load_state_dict(state)
        kind(now).load_state_dict(kind(now).state_dict())
        with pytest.raises(ValueError, match=f"different loader.*{step}"):
            kind(now).load_state_dict(state, strict=False)
