import contextlib
import itertools
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

from tests.processes import open_files, open_paths

pytest.importorskip("av")
pytest.importorskip("pyarrow")

import av
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from fastpipe import ChunkDataset, ChunkLoader, StoreError, open_arrays
from fastpipe.cli.main import main
from fastpipe.formats import open_sources
from fastpipe.formats.lerobot import cameras, decoders, image_bytes
from tests.formats import lerobot_sets as sets
from tests.formats.lerobot_sets import CAMERA, rows_spelled, write_dataset

ROWS = list(range(58))
EPISODE_ROWS = [ROWS[:13], ROWS[13:33], ROWS[33:42], ROWS[42:]]
BOTH = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def everything(dataset, **arguments):
    return next(iter(ChunkLoader(dataset, 1000, **arguments)))


def frames_of(root, episodes=range(4), **arguments):
    dataset = ChunkDataset(root, [CAMERA], **arguments).select_episodes(episodes)
    return everything(dataset)[CAMERA]


def camera_of(root):
    return open_sources(root)[0].open_array(CAMERA)


def set_episodes(root, name, values):
    sets.change_table(sets.v3_episodes(root), sets.with_column(name, values))


@BOTH
@pytest.mark.parametrize(
    "encoding",
    ["av1", "h264", "h264-uneven", "h264-open", "h264-refresh", "hevc-open", "mpeg4", "images"],
)
def test_each_frame_is_its_rows_when_shuffled(tmp_path, version, encoding):
    root = write_dataset(tmp_path, version, encoding=encoding)
    dataset, seen = ChunkDataset(root, windows={CAMERA: [-2, 0]}, pad=True), []
    for batch in ChunkLoader(dataset, 16, shuffle=True):
        index, frame = batch["index"].numpy(), batch["frame_index"].numpy()
        assert rows_spelled(batch[CAMERA]) == np.c_[index - frame.clip(max=2), index].tolist()
        assert batch["action"].tolist() == (np.c_[index, -index] / 2).tolist()
        assert batch["task"] == [sets.TASKS[number % 2] for number in batch["episode_index"]]
        seen += index.tolist()
    assert sorted(seen) == ROWS != seen


def test_bands_are_whole_groups_of_pictures(tmp_path):
    regular = camera_of(write_dataset(tmp_path / "a", lengths=(13, 20)))
    assert regular.band_edges.tolist() == [0, 8, 13, 21, 29, 33]
    uneven = camera_of(write_dataset(tmp_path / "b", lengths=(13, 20), encoding="h264-uneven"))
    assert uneven.band_edges.tolist() == [0, 12, 13, 25, 33]
    assert regular.keyframe_edges.tolist() == [*range(0, 13, 2), *range(13, 33, 2), 33]
    assert uneven.keyframe_edges.tolist() == [0, 3, 12, 13, 16, 25, 26, 33]


@pytest.mark.parametrize("encoding", ["av1", "h264-uneven", "h264-open", "hevc-open", "images"])
def test_some_rows_of_a_band_equal_those_of_the_whole(tmp_path, encoding):
    source = open_sources(write_dataset(tmp_path, lengths=(13, 20), encoding=encoding))[0]
    random = np.random.default_rng(0)
    for array in map(source.open_array, [CAMERA, "gripper", "task"]):
        for band, count in itertools.product(range(array.band_count), (0, 1, 2, 3, 9)):
            whole = array.new_band(band)
            places, targets = (
                random.integers(len(whole), size=count),
                random.permutation(12)[:count],
            )
            out = np.zeros((12, *whole.shape[1:]), whole.dtype)
            expected = out.copy()
            expected[targets] = whole[places]
            array.read_rows(band, places, out, targets)
            assert np.array_equal(out, expected)


def test_only_what_some_rows_need_is_decoded(tmp_path, monkeypatch):
    camera = camera_of(write_dataset(tmp_path, lengths=(13,), encoding="h264-plain"))
    decoder, fed, converted = decoders._VideoDecoder, [], []
    decode, to_rgb = decoder._decoded, decoder.to_rgb
    monkeypatch.setattr(
        decoder, "_decoded", lambda self, run: decode(self, (fed.append(p[0]) or p for p in run))
    )
    monkeypatch.setattr(
        decoder, "to_rgb", lambda self, f, *more: converted.append(f.pts) or to_rgb(self, f, *more)
    )
    out = np.empty((3, *camera.shape[1:]), np.uint8)
    camera.read_rows(0, np.array([4, 1, 4]), out, np.arange(3))
    assert (rows_spelled(out), fed, converted) == ([4, 1, 4], [0, 1, 4], [1, 4])


def test_a_file_with_other_keyframes_than_the_sampled_ones_is_read_rightly(tmp_path):
    root = write_dataset(tmp_path, "v2.1")
    sets.join_videos(sets.v2_video(root, 1), [sets.encoded(tuple(EPISODE_ROWS[1]), "hevc-open")])
    assert camera_of(root).band_rows == 8
    assert rows_spelled(frames_of(root)) == ROWS


def test_files_are_indexed_once_when_needed_and_none_stays_open(tmp_path, monkeypatch):
    root = write_dataset(tmp_path, "v2.1", lengths=[6] * 24)
    indexed, index, before = [], cameras.index_packets, open_files()
    monkeypatch.setattr(cameras, "index_packets", lambda f: indexed.append(f.key) or index(f))
    everything(ChunkDataset(root, ["action"]))
    assert not indexed
    dataset = ChunkDataset(root)
    assert len(indexed) == 3
    for _ in range(2):
        assert sorted(rows_spelled(everything(dataset, shuffle=True)[CAMERA])) == list(range(144))
    assert len(indexed) == len(set(indexed)) == 24
    assert len(decoders._POOL.get(decoders._DecoderPool)._idle) <= 16
    assert open_files() <= before
    assert not [path for path in open_paths() if str(root) in path]


@pytest.mark.parametrize("filmed", [{}, {7: [21, 22], 8: [24, 25, 26, 200]}], ids=["sound", "not"])
def test_a_long_video_is_not_indexed_whole_for_a_few_of_its_episodes(tmp_path, filmed):
    root = write_dataset(tmp_path, lengths=[3] * 50, encoding="h264-plain")
    times = []  # with ten episodes to a video
    for file in range(5):
        rows = [filmed.get(n, range(3 * n, 3 * n + 3)) for n in range(10 * file, 10 * file + 10)]
        videos = [sets.encoded(tuple(own), "h264-plain") for own in rows]
        times += itertools.pairwise(sets.join_videos(sets.v3_video(root, file), videos))
    set_episodes(root, f"videos/{CAMERA}/file_index", np.arange(50) // 10)
    for name, values in zip(("from", "to"), np.array(times).T, strict=True):
        set_episodes(root, f"videos/{CAMERA}/{name}_timestamp", values)
    camera = camera_of(root)
    camera._videos.clear()
    assert [rows_spelled(camera.new_band(n)) for n in (9, 2)] == [[27, 28, 29], [6, 7, 8]]
    assert not camera._videos or not hasattr(av.stream.Stream, "index_entries")
    if filmed:
        with pytest.raises(StoreError, match=r"Episode 7, .* 3 rows.* 2 frames"):
            camera.new_band(7)
    assert rows_spelled([camera.new_band(n)[0] for n in range(10, 50)]) == [*range(30, 150, 3)]


@pytest.mark.parametrize("encoding", ["h264", "images"])
def test_resizing_is_antialiased(tmp_path, encoding):
    root = write_dataset(tmp_path, encoding=encoding)
    small = frames_of(root, resize=(10, 12)).numpy()
    for frame, whole in zip(small, frames_of(root).numpy(), strict=True):
        expected = np.asarray(Image.fromarray(whole).resize((12, 10), Image.Resampling.BILINEAR))
        assert np.abs(frame.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("encoding", ["h264", "images", "turned"])
def test_fit_cuts_or_pads_as_pillow_does_and_has_its_own_decoded_frames(tmp_path, encoding):
    root = write_dataset(tmp_path / "a", "v2.1", (4,), encoding.replace("turned", "h264"))
    if encoding == "turned":
        sets.mark_as_turned(sets.v2_video(root, 0), 0, 1, -1, 0)
    wholes = [*map(Image.fromarray, frames_of(root, [0]).numpy())]
    ways = {"stretch": Image.Image.resize, "cover": ImageOps.fit, "contain": ImageOps.pad}
    for fit, pillows in ways.items():
        dataset = ChunkDataset(root, [CAMERA], resize=(32, 32), fit=fit)
        found = everything(dataset, decoded_dir=tmp_path / "decoded")[CAMERA].numpy()
        expected = np.array([pillows(it, (32, 32), Image.Resampling.BILINEAR) for it in wholes])
        assert np.abs(found.astype(int) - expected).mean() < 3
    assert not found[:, [0, -1]].any() or not found[:, :, [0, -1]].any()


def test_fit_never_blends_depth(tmp_path):
    root = write_dataset(tmp_path, lengths=(3,), encoding="depth")
    depth = frames_of(root, [0]).numpy()
    assert np.array_equal(
        frames_of(root, [0], resize=(32, 20), fit="cover"), depth[:, 1::2, 21:60:2]
    )
    padded = np.pad(depth[:, 1::2, 1::2], [(0, 0), (4, 4), (0, 0), (0, 0)])
    assert np.array_equal(frames_of(root, [0], resize=(40, 40), fit="contain"), padded)


@pytest.mark.parametrize("arguments", [{"fit": "cover"}, {"fit": "pad", "resize": (8, 8)}])
def test_a_bad_fit_is_refused(tmp_path, arguments):
    with pytest.raises(ValueError, match="fit="):
        ChunkDataset(write_dataset(tmp_path), **arguments)


def test_videos_of_two_sizes_need_resize(tmp_path):
    root = write_dataset(tmp_path, "v2.1")
    sets.join_videos(sets.v2_video(root, 1), [sets.encoded(tuple(EPISODE_ROWS[1]), size=(32, 48))])
    with pytest.raises(StoreError, match=r"Episode 1, .*\(32, 48\).*\(64, 80\).*resize="):
        frames_of(root)
    assert rows_spelled(frames_of(root, resize=(32, 40))) == ROWS


@pytest.mark.parametrize("resize", [224, (1, 2, 3), (0, 4), (4.5, 4), (4, 10**6)])
def test_a_bad_resize_is_refused(tmp_path, resize):
    with pytest.raises((TypeError, ValueError), match="resize"):
        ChunkDataset(write_dataset(tmp_path), resize=resize)


def test_resize_is_refused_without_cameras(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4, 8, 8, 3), np.uint8))
    with pytest.raises(ValueError, match="cameras of a LeRobot dataset"):
        ChunkDataset(tmp_path / "x.npy", resize=(4, 4))


@pytest.mark.parametrize(
    ("settings", "checksum"),  # of what LeRobot 0.7.1 gives for the codes 0 to 4095
    [
        ({}, 3586300265),
        ({"video.use_log": False}, 974721933),
        ({"video.depth_min": 0.2, "video.depth_max": 3.0, "video.shift": 1.0}, 1532378374),
    ],
)
def test_depth_video_gives_lerobots_millimetres(tmp_path, settings, checksum):
    root = write_dataset(tmp_path, lengths=(3, 4), encoding="depth")
    sets.change_info(root, lambda info: info["features"][CAMERA]["info"].update(settings))
    depth = frames_of(root, [0, 1]).numpy()
    assert depth.shape == (7, 64, 80, 1)
    values = depth[0].ravel()[:4096]
    assert zlib.crc32(values) == checksum
    assert np.array_equal(depth[5, ..., 0], values[sets.depth_codes(5)])
    assert np.array_equal(frames_of(root, [0, 1], resize=(32, 20)), depth[:, 1::2, 2::4])


def test_depth_in_another_encoding_is_refused(tmp_path):
    root = write_dataset(tmp_path)
    sets.change_info(root, lambda i: i["features"][CAMERA]["info"].update(is_depth_map=True))
    with pytest.raises(StoreError, match=r"depth stored as yuv420p.*keys="):
        ChunkDataset(root)


@pytest.mark.parametrize(("unit", "dtype", "format"), [("mm", "u2", "PNG"), ("m", "f4", "TIFF")])
def test_depth_images_give_millimetres(tmp_path, unit, dtype, format):
    root = write_dataset(tmp_path, "v2.1", lengths=(3,), encoding="images")
    depth = np.arange(3 * 64 * 80).reshape(3, 64, 80).astype(dtype)
    cells = [sets.png(frame, format) for frame in depth]
    sets.change_table(sets.v2_table(root, 0), sets.with_column(CAMERA, cells))
    settings = {"is_depth_map": True, "depth_unit": unit}
    sets.change_info(root, lambda info: info["features"][CAMERA].update(info=settings))
    assert np.array_equal(frames_of(root, [0])[..., 0], depth * (1000 if unit == "m" else 1))


def test_a_grey_first_image_does_not_take_the_colour_from_the_rest(tmp_path):
    root = write_dataset(tmp_path, "v2.1", lengths=(2,), encoding="images")
    cells = [sets.png(sets.frame_of(0)[..., 0]), sets.png(sets.frame_of(1))]
    sets.change_table(sets.v2_table(root, 0), sets.with_column(CAMERA, cells))
    with pytest.raises(StoreError, match=r"Episode 0, .*mode RGB.*mode L.*alike"):
        frames_of(root, [0])


def test_long_episodes_of_images_are_read_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(cameras, "_IMAGE_BAND_PIXELS", 1)
    root = write_dataset(tmp_path, lengths=(150, 70), encoding="images")
    pq.write_table(pq.read_table(path := sets.v3_table(root, 0)), path, row_group_size=110)
    assert camera_of(root).band_rows == 32
    assert rows_spelled(frames_of(root, [0, 1])) == list(range(220))


def test_images_in_one_long_row_group_are_not_read_again_for_each_band(tmp_path, monkeypatch):
    monkeypatch.setattr(cameras, "_IMAGE_BAND_PIXELS", 1)
    root = write_dataset(tmp_path, lengths=(100, 150), encoding="images")
    pq.write_table(pq.read_table(path := sets.v3_table(root, 0)), path, row_group_size=230)
    dataset, taken, bytes_in = ChunkDataset(root, [CAMERA, "index"]), [], image_bytes._bytes_in
    rows, read = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(image_bytes, "_bytes_in", lambda cell: taken.append(1) or bytes_in(cell))
    monkeypatch.setattr(
        pq.ParquetFile,
        "iter_batches",
        lambda *given, **more: (rows.append(len(b)) or b for b in read(*given, **more)),
    )
    batch = everything(pickle.loads(pickle.dumps(dataset)), shuffle=True)
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist()
    assert len(taken) <= 2 * 250 and sum(rows) <= 3 * 250 + 32


def test_one_long_task_widens_no_row_and_changes_no_state(tmp_path):
    plain, root = (write_dataset(tmp_path / name, "v2.1") for name in "ab")
    texts = ["pick", "then " * 400]
    sets.write_lines(
        root / "meta/tasks.jsonl", [{"task_index": n, "task": texts[n]} for n in (0, 1)]
    )
    assert open_arrays(root)["task"].dtype == object
    state = ChunkLoader(root, keys=["task"]).state_dict()
    assert state["fingerprint"]["arrays"] == ["task str64000 []"]
    batch = everything(ChunkDataset([plain, root], ["task"]))
    assert [batch["task"][row] for row in (0, 13, 58, 71)] == [*sets.TASKS, *texts]


@pytest.mark.parametrize("encoding", ["av1", "h264-open"])
@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_a_video_marked_as_turned_comes_upright(tmp_path, encoding, matrix, upright):
    root = write_dataset(tmp_path, "v2.1", lengths=(13,), encoding=encoding)
    coded, state = frames_of(root, [0]).numpy(), ChunkLoader(root, seed=0).state_dict()
    sets.mark_as_turned(sets.v2_video(root, 0), *matrix)
    assert np.array_equal(frames_of(root, [0]), upright(coded))
    planar = open_sources(root)[0].in_lerobot_style().open_array(CAMERA).read_all()
    assert np.array_equal(planar.transpose(0, 2, 3, 1), upright(coded))
    half = upright(coded)[:, ::2, ::2]
    assert np.abs(frames_of(root, [0], resize=half.shape[1:3]).numpy() - half / 1).mean() < 12
    assert ChunkLoader(root, seed=0).state_dict() == state
    sets.mark_as_turned(sets.v2_video(root, 0), 0.7, 0.7, -0.7, 0.7)
    with pytest.raises(StoreError, match="right angles"):
        frames_of(root, [0])


@pytest.mark.parametrize("encoding", ["h264-refresh", "h264-refresh-b"])
def test_intra_refresh_gives_the_frames_of_decoding_from_the_start(tmp_path, encoding):
    root = write_dataset(tmp_path, "v2.1", lengths=(60,), encoding=encoding)
    with av.open(str(sets.v2_video(root, 0))) as video:
        expected = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    for row in range(3, 60, 2):
        camera, out = camera_of(root), np.empty((1, 64, 80, 3), np.uint8)
        band = camera.band_edges.searchsorted(row, "right") - 1
        camera.read_rows(band, np.array([row - camera.band_edges[band]]), out, np.array([0]))
        assert np.array_equal(out[0], expected[row])


@BOTH
def test_splits_and_numbers_are_the_datasets_own(tmp_path, version):
    root = write_dataset(tmp_path, version)
    if version == "v3.0":
        sets.change_table(sets.v3_episodes(root), lambda table: table.take([3, 0, 2]))
    else:
        lines = (root / "meta/episodes.jsonl").read_bytes().splitlines(keepends=True)
        (root / "meta/episodes.jsonl").write_bytes(lines[3] + lines[0] + lines[2] + lines[0])
    dataset = ChunkDataset(root)
    assert dataset.episode_numbers.tolist() == [0, 2, 3]
    batch = everything(dataset.select_episodes("train"))
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist() == ROWS[:13] + ROWS[33:42]


@pytest.mark.parametrize("place", ["zip", "server"])
def test_a_dataset_reads_from_a_zip_or_a_server(request, tmp_path, place):
    if place == "zip":
        source = shutil.make_archive(tmp_path / "set", "zip", write_dataset(tmp_path / "set"))
    else:
        server = request.getfixturevalue("server")
        write_dataset(server.folder / "set", encoding="h264-open")
        source = f"{server.url}/set"
    batch = everything(ChunkDataset(source))
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist() == ROWS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_used_dataset_survives_a_pickle_and_a_fork(tmp_path):
    dataset = ChunkDataset(write_dataset(tmp_path, encoding="av1"))
    everything(dataset)
    assert rows_spelled(everything(pickle.loads(pickle.dumps(dataset)))[CAMERA]) == ROWS
    if hasattr(os, "fork"):
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(rows_spelled(dataset[40][CAMERA])), daemon=True
        )
        with decoders._POOL.get(decoders._DecoderPool)._lock:
            child.start()
        child.join(30)
        assert child.exitcode == 40


def test_knowing_the_format_imports_none_of_its_libraries():
    code = "import sys, fastpipe.formats.lerobot; assert not {'av', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", ["h264", "images"])
def test_identities_differ_wherever_values_may(tmp_path, encoding):
    root = write_dataset(tmp_path, encoding=encoding)

    def identities(change=lambda source: source):
        camera = change(open_sources(root)[0]).open_array(CAMERA)
        return [camera.identity(band) for band in range(camera.band_count)]

    first = identities()
    assert first == identities() and len(set(first) - {None}) == len(first)
    assert not set(first) & set(identities(lambda source: source.with_form(size=(32, 40))))
    assert not set(first) & set(identities(lambda source: source.in_lerobot_style()))
    path = (sets.v3_table if encoding == "images" else sets.v3_video)(root, 1)
    os.replace(shutil.copy2(path, root / "copy"), path)  # of the same size and modification time
    assert identities()[0] == first[0] and identities()[-1] != first[-1]
    if encoding != "images":
        set_episodes(root, f"videos/{CAMERA}/from_timestamp", [29 / 30, 0, 20 / 30, 0])
        assert not set(first) & set(identities())


# Datasets that break the rules, but whose right values are beyond doubt.


def test_wrong_file_numbers_and_row_ranges_and_stale_tables_are_passed_over(tmp_path):
    root = write_dataset(tmp_path)
    stale = sets.with_column("gripper", np.full(33, -1, np.int16))
    sets.write_table(sets.v3_table(root, 7), [stale(pq.read_table(sets.v3_table(root, 0)))])
    set_episodes(root, "data/file_index", [0, 0, 0, 5])
    set_episodes(root, "dataset_from_index", [13, 0, 99, 42])
    assert everything(ChunkDataset(root))["gripper"].tolist() == ROWS
    set_episodes(root, "data/file_index", [1, 1, 1, 1])
    with pytest.raises(StoreError, match=r"episode 0: .*13 in data/chunk-000/file-007"):
        everything(ChunkDataset(root))


@pytest.mark.parametrize("drift", [0.3, 0.9, 2.0, -1.0])
def test_drifting_times_do_not_move_frames(tmp_path, drift):
    root = write_dataset(tmp_path)
    times = (np.array([0, 13, 33, 42]) + np.arange(4) * drift) / 30
    set_episodes(root, f"videos/{CAMERA}/from_timestamp", [*times[:3], 0])
    set_episodes(root, f"videos/{CAMERA}/to_timestamp", [*times[1:], 15 / 30])
    sets.change_table(sets.v3_table(root, 0), sets.with_column("timestamp", np.arange(33) + 1.7e9))
    assert rows_spelled(frames_of(root)) == ROWS


def shared_videos(root, lengths, files, starts):
    """Three episodes lie in each video, whatever `files` and `starts`, in frames, say."""
    write_dataset(root, lengths=lengths)
    set_episodes(root, f"videos/{CAMERA}/file_index", files)
    set_episodes(root, f"videos/{CAMERA}/from_timestamp", np.divide(starts, 30))
    set_episodes(root, f"videos/{CAMERA}/to_timestamp", np.add(starts, lengths) / 30)
    return root


@pytest.mark.parametrize(
    ("files", "starts", "readable"),
    [
        ("000111222", [0, 6, 12, 18, 6, 12, 0, 6, 12], "012345678"),  # one stale offset
        ("000111222", [0, 6, 12, 18, 24, 30, 36, 42, 48], "012345678"),  # all from the first file
        ("000111222", [0, 6, 12, 18, 24, 12, 0, 6, 12], "012678"),
        ("000011222", [0, 6, 12, 0, 6, 12, 0, 6, 12], "45678"),  # one stale file number
        ("000000000", [0, 6, 12, 0, 6, 12, 0, 6, 12], ""),
        ("000011122", [0, 6, 12, 18, 6, 12, 18, 6, 12], "78"),  # each rollover noted too late
        ("001112222", [0, 6, 12, 0, 6, 12, 0, 6, 12], "01"),  # or too early
        ("000111221", [0, 6, 12, 0, 6, 12, 0, 6, 12], "0123467"),
    ],
)
def test_an_episode_never_gets_the_frames_of_another(tmp_path, capsys, files, starts, readable):
    root = shared_videos(tmp_path, [6] * 9, list(map(int, files)), starts)
    found = ""
    for episode in range(9):
        with contextlib.suppress(StoreError):
            frames = frames_of(root, [episode])
            assert rows_spelled(frames) == list(range(6 * episode, 6 * episode + 6))
            found += str(episode)
    assert found == readable
    assert main(["inspect", "--verify", "--keys", CAMERA, "--", str(root)]) == (len(found) < 9)


def test_episodes_may_lie_in_any_order_if_every_video_adds_up(tmp_path):
    root = shared_videos(tmp_path, [6] * 4, [0, 0, 0, 1], [12, 0, 6, 0])
    assert rows_spelled(frames_of(root)[::6]) == [12, 0, 6, 18]


@BOTH
def test_a_length_of_0_is_taken_from_the_table(tmp_path, version):
    root = write_dataset(tmp_path, version)
    if version == "v3.0":
        set_episodes(root, "length", [13, 0, 9, 0])
    else:
        listed = root / "meta/episodes.jsonl"
        listed.write_bytes(listed.read_bytes().replace(b"20", b"0").replace(b"16", b"0"))
    batch = everything(ChunkDataset(root))
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist() == ROWS


@BOTH
def test_a_home_made_dataset_is_completed(tmp_path, version):
    root = write_dataset(tmp_path, version)
    expected = everything(ChunkDataset(root))
    for path in root.glob("data/*/*"):
        sets.change_table(
            path, lambda t: t.drop(["index", "task_index", "frame_index", "timestamp"])
        )
        lists = pq.read_table(path)["action"].to_pylist()
        sets.change_table(path, sets.with_column("action", pa.array(lists, pa.list_(pa.float32()))))

    def change(info):
        del info["features"]["index"], info["splits"], info["total_frames"]
        info["features"]["action"].update(dtype="int64", shape=[7])
        info["features"][CAMERA].update(shape=[3, 480, 640], info={"video.codec": "av1"})
        info["features"]["language_events"] = {"dtype": "language", "shape": [1]}
        if version != "v3.0":
            template = info["data_path"].replace("episode_chunk", "chunk_index")
            info["data_path"] = "./" + template.replace("{episode_index", "{file_index")

    sets.change_info(root, change)
    batch = everything(ChunkDataset(root))
    assert batch.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(batch[name], values, 1e-6) if name != "task" else None
    assert batch["task"] == expected["task"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_may_be_saved_by_any_editor(tmp_path, encoding):
    root = write_dataset(tmp_path, "v2.0")
    for path in (root / "meta").iterdir():
        text = path.read_text("utf-8").replace("\n", "\r\n\r\n").replace(", ", ",\r\n\t")
        path.write_bytes(text.replace('"length": 13', '"length": 13.0').encode(encoding))
    (root / "data/chunk-000/._episode_000000.parquet").write_text("macOS")
    batch = everything(ChunkDataset(root))
    assert batch["index"].tolist() == ROWS and batch["task"][13] == "öffne die Schublade"


@BOTH
def test_spare_frames_are_ignored_only_where_timestamps_say_so(tmp_path, version):
    root = write_dataset(tmp_path, version, filmed={0: [*ROWS[:13], 200, 201]})
    assert rows_spelled(frames_of(root)) == ROWS
    path = (sets.v3_table if version == "v3.0" else sets.v2_table)(root, 0)
    trimmed = pq.read_table(path)["timestamp"].to_numpy() + np.float32(2 / 30)
    sets.change_table(path, sets.with_column("timestamp", trimmed))
    with pytest.raises(StoreError, match=r"Episode 0, .* 13 rows, but its video has 15 frames"):
        frames_of(root)


# Those whose values are in doubt.


@BOTH
@pytest.mark.parametrize("others", [{}, {2: [*EPISODE_ROWS[2], 200, 201]}], ids=["", "made up"])
def test_a_short_video_fails_alone(tmp_path, version, others):
    root = write_dataset(tmp_path, version, filmed={1: EPISODE_ROWS[1][:-2], **others})
    with pytest.raises(StoreError, match=rf"Episode 1, camera '{CAMERA}'.* 20 rows.* 18 frames"):
        frames_of(root)
    assert rows_spelled(frames_of(root, [0, 2, 3])) == ROWS[:13] + ROWS[33:]


@pytest.mark.parametrize("lacking", [1, 2, 9])
def test_frames_that_are_lost_at_an_unknown_place_fail_the_whole_file(tmp_path, lacking):
    root = write_dataset(tmp_path, filmed={0: ROWS[: 13 - lacking]})
    set_episodes(root, f"videos/{CAMERA}/from_timestamp", [0, 13 / 30, 33 / 30, 0])
    set_episodes(root, f"videos/{CAMERA}/to_timestamp", [13 / 30, 33 / 30, 42 / 30, 16 / 30])
    for episode in range(3):
        with pytest.raises(
            StoreError, match=rf"Episode {episode}.* 42 rows.* {42 - lacking} frames"
        ):
            frames_of(root, [episode])
    assert rows_spelled(frames_of(root, [3])) == ROWS[42:]


@pytest.mark.parametrize("encoding", ["av1", "h264-uneven"])
@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}], ids=["index last", "first"])
def test_a_cut_video_never_gives_a_wrong_frame(tmp_path, encoding, options):
    root = write_dataset(tmp_path, "v2.1", encoding=encoding)
    path = sets.v2_video(root, 1)
    sets.join_videos(path, [sets.encoded(tuple(EPISODE_ROWS[1]), encoding)], **options)
    os.truncate(path, path.stat().st_size - (100 if options else 600))
    with pytest.raises(StoreError, match=r"Episode 1, .*000001.mp4(?=.*20 rows).* \d+ frames"):
        frames_of(root)
    assert rows_spelled(frames_of(root, [0, 2])) == ROWS[:13] + ROWS[33:42]


@pytest.mark.parametrize("encoding", ["av1", "h264-uneven"])
def test_episodes_before_the_cut_in_a_shared_video_are_read(tmp_path, encoding):
    root = write_dataset(tmp_path, encoding=encoding)
    videos = [sets.encoded(tuple(rows), encoding) for rows in EPISODE_ROWS[:3]]
    sets.join_videos(sets.v3_video(root, 0), videos, movflags="faststart")
    os.truncate(sets.v3_video(root, 0), camera_of(root)._find(0, 0)[0].starts[20] + 3)
    assert rows_spelled(frames_of(root, [0, 3])) == ROWS[:13] + ROWS[42:]
    for episode, counts in ((1, "20 rows.* after 7 frames"), (2, "9 rows.* after 0 frames")):
        with pytest.raises(StoreError, match=f"Episode {episode}, .*{counts}"):
            frames_of(root, [episode])


@pytest.mark.parametrize("encoding", ["av1", "h264", "hevc-open", "mpeg4"])
def test_a_packet_of_zeros_is_not_painted_over(tmp_path, encoding):
    root = write_dataset(tmp_path, "v2.1", lengths=(13,), encoding=encoding)
    index, _ = camera_of(root)._find(0, 0)
    with open(sets.v2_video(root, 0), "r+b") as file:
        file.seek(index.starts[1])
        file.write(bytes(index.sizes[1]))
    with pytest.raises(StoreError, match=r"Episode 0, .*do not decode"):
        frames_of(root, [0])


def test_a_video_that_changes_after_opening_is_refused(tmp_path):
    dataset = ChunkDataset(write_dataset(tmp_path, "v2.1"))
    shutil.copy(sets.v2_video(tmp_path, 1), sets.v2_video(tmp_path, 0))
    with pytest.raises(StoreError, match="has changed"):
        everything(dataset)


@BOTH
def test_open_arrays_follows_rewritten_tables_videos_and_tasks(tmp_path, version):
    root, is_v3 = write_dataset(tmp_path, version, lengths=(4,)), version == "v3.0"

    def read():
        found = open_arrays(root)
        return found["gripper"][1], rows_spelled(found[CAMERA][1]), found["task"][1]

    assert read() == (1, 1, sets.TASKS[0])
    table = (sets.v3_table if is_v3 else sets.v2_table)(root, 0)
    sets.change_table(table, sets.with_column("gripper", [70] * 4))
    assert read() == (70, 1, sets.TASKS[0])
    video = (sets.v3_video if is_v3 else sets.v2_video)(root, 0)
    sets.join_videos(video, [sets.encoded((50, 51, 52, 53))])
    assert read() == (70, 51, sets.TASKS[0])
    if is_v3:
        sets.change_table(root / "meta/tasks.parquet", sets.with_column("task_index", [1, 0]))
    else:
        sets.write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": sets.TASKS[1]}])
    assert read() == (70, 51, sets.TASKS[1])


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.slice(1), "13 rows, but the table has 12"),
        (lambda table: table.take([1, 0, *range(2, len(table))]), "order of frame_index"),
        (lambda t: sets.with_column("task_index", np.full(len(t), 7))(t), "task_index 7 is not"),
        (lambda t: sets.with_column("gripper", np.full(len(t), 2**20))(t), "do not fit"),
        (lambda t: sets.with_column("action", [[0.0]] + [[0.0] * 2] * (len(t) - 1))(t), "differ"),
        (lambda t: sets.with_column("index", [0, None] + [2] * (len(t) - 2))(t), "index"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, version, change, message):
    root = write_dataset(tmp_path, version)
    sets.change_table((sets.v3_table if version == "v3.0" else sets.v2_table)(root, 0), change)
    with pytest.raises(StoreError, match=rf"(?s)(?=.*0\.parquet)(?=.*pisode 0).*{message}"):
        everything(ChunkDataset(root))


@BOTH
def test_a_partial_download_serves_the_episodes_that_it_has(tmp_path, version):
    root = write_dataset(tmp_path, version)
    is_v3 = version == "v3.0"
    table = (sets.v3_table if is_v3 else sets.v2_table)(root, 0)
    video = sets.v3_video(root, 1) if is_v3 else sets.v2_video(root, 3)
    table.unlink()
    video.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    dataset = ChunkDataset(root)
    with pytest.raises(StoreError, match=rf"(?s){table.name}.*missing.*{video.name}.*LFS.*2\]"):
        ChunkLoader(dataset)
    with pytest.raises(StoreError, match=rf"Episode 0, .*{table.name}: the file is missing"):
        dataset[0]
    batch = everything(dataset.select_episodes([2]))
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist() == ROWS[33:42]
    shutil.rmtree(root / "videos")
    with pytest.raises(StoreError, match=r"\.mp4: the file is missing.*keys="):
        ChunkDataset(root)
    assert len(everything(ChunkDataset(root, ["action"]).select_episodes([2, 3]))["action"]) == 25


@BOTH
@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_link_that_leads_nowhere_is_a_missing_file(tmp_path, version):
    root, is_v3 = write_dataset(tmp_path, version), version == "v3.0"
    table, video = (sets.v3_table, sets.v3_video) if is_v3 else (sets.v2_table, sets.v2_video)
    for path in (table(root, 0), video(root, 1 if is_v3 else 3)):
        path.unlink()
        path.symlink_to("nowhere")
    batch = everything(ChunkDataset(root).select_episodes([2]))
    assert rows_spelled(batch[CAMERA]) == batch["index"].tolist() == ROWS[33:42]
    with pytest.raises(StoreError, match="link leads nowhere"):
        ChunkLoader(root)


def test_verify_lists_every_defect(tmp_path, capsys):
    root = write_dataset(tmp_path, "v2.1", filmed={1: EPISODE_ROWS[1][:-1]})
    sets.v2_video(root, 3).unlink()
    os.truncate(sets.v2_table(root, 2), 500)
    assert main(["inspect", "--verify", str(root)]) == 1
    report = capsys.readouterr().out.partition("Verified")[2]
    assert report.count("20 rows, but its video has 19 frames") == 1
    assert report.count("episode_000003.mp4: the file is missing") == 1
    assert "episode_000002.parquet: it is damaged, or its recording was interrupted" in report
    assert "Episode 0" not in report


@pytest.mark.parametrize(
    "template",
    [
        "../other/{episode_index}.mp4",
        "/tmp/{episode_index}.mp4",
        "C:\\{episode_index}.mp4",
        "videos\\..\\..\\{episode_index}.mp4",
        "file:///{episode_index}.mp4",
        "{video_key.__class__}/{episode_index}",
        "{episode_index:0999999999d}",
        "{episode_index",
        "{episode}",
        "one.mp4",
        None,
    ],
)
def test_a_path_template_cannot_lead_outside(tmp_path, template):
    root = write_dataset(tmp_path, "v2.1")
    sets.change_info(root, lambda info: info.update(video_path=template))
    with pytest.raises(StoreError, match=r"info\.json: video_path"):
        ChunkDataset(root)


def test_a_cameras_name_cannot_lead_outside(tmp_path):
    root = write_dataset(tmp_path, "v2.1")
    sets.change_info(root, lambda i: i["features"].update({"../../..": i["features"][CAMERA]}))
    with pytest.raises(StoreError, match="not a path inside the dataset"):
        ChunkDataset(root)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("info.json", lambda text: text[:-9], "not valid JSON"),
        ("info.json", lambda text: text.replace("v2.1", "v1.6"), "reads v2.0, v2.1 and v3.0"),
        ("info.json", lambda text: text.replace('"fps": 30', '"fps": 0'), "fps must be"),
        ("info.json", lambda text: '{"storage_format": "lance",' + text[1:], "Lance"),
        ("episodes.jsonl", lambda text: "", "no episodes"),
        ("episodes.jsonl", lambda text: text.replace("13", "-1"), "whole 'length'"),
        ("episodes.jsonl", lambda text: text.replace("13", "9" * 11), "limit"),
        ("episodes.jsonl", lambda text: text.replace('x": 1', 'x": 0'), "episode 0 twice"),
        ("tasks.jsonl", lambda text: text.replace('x": 1', 'x": 0'), "two texts"),
    ],
)
def test_bad_metadata_is_explained(tmp_path, name, change, message):
    path = write_dataset(tmp_path, "v2.1") / "meta" / name
    path.write_text(change(path.read_text("utf-8")), "utf-8")
    with pytest.raises(StoreError, match=rf"{name}: .*{message}"):
        ChunkDataset(tmp_path)


def test_tasks_are_not_left_out_silently(tmp_path):
    (write_dataset(tmp_path, "v2.1") / "meta/tasks.jsonl").write_text("")
    with pytest.raises(StoreError, match=r"not in the list of tasks.*keys="):
        ChunkDataset(tmp_path)


def test_a_real_robots_frames_equal_lerobots(outside_data):
    expected = np.load(outside_data / "lerobot/g1-v2.1.expected.npz")
    dataset = ChunkDataset(outside_data / "lerobot/g1-v2.1").select_episodes([1, 2])
    checksums, actions = [], []
    for batch in ChunkLoader(dataset, 32, memory="128MiB"):
        checksums += map(zlib.crc32, batch["observation.images.cam_high"].numpy())
        actions += batch["action"].tolist()
    assert checksums == expected["frame_crc32"].tolist()
    assert actions == expected["action"].tolist()


@pytest.mark.parametrize(
    ("name", "count", "checksum"),  # of torchcodec 0.17's frames, as (frame, height, width, 3)
    [
        ("bt601_full_range", 60, 4134638047),
        ("bt601_limited_range", 60, 3211005135),
        ("bt709_full_range", 30, 1950335704),
        ("discard_first_keyframe", 25, 4003618058),
        ("h265_video", 10, 789582325),
        ("test_non_zero_start", 12, 61313413),
        ("testsrc2_av1_10bit", 25, 2344685616),
        ("testsrc2_odd_height_and_width_444", 25, 3686099314),
    ],
)
def test_unusual_videos_equal_torchcodecs(outside_data, tmp_path, name, count, checksum):
    root = write_dataset(tmp_path, "v2.1", lengths=(count,), filmed={0: [0]})
    shutil.copy(outside_data / f"videos/{name}.mp4", sets.v2_video(root, 0))
    assert zlib.crc32(camera_of(root).read_all()) == checksum
    planar = open_sources(root)[0].in_lerobot_style().open_array(CAMERA).read_all()
    assert zlib.crc32(planar.transpose(0, 2, 3, 1).copy()) == checksum
