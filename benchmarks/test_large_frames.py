"""Large frames.

The frames are a real robot's 640x480 footage. The Zarr stores have four cameras and 2,000 frames in
chunks of 100, which is 7.4 GB decoded. Five different chunks are repeated, so the page cache holds
them all. The video has one camera and 20 episodes of 250 frames, each with one keyframe. `memory`
is a fifth of the decoded data, and batches of 32 are shuffled. We are timed over a first epoch.

The DataLoader shuffles exactly, with a worker on each core. It indexes `array[i]`, or seeks with
PyAV and converts only the wanted frame.
"""

import os
import time
from contextlib import closing
from functools import partial
from itertools import islice

import av
import numcodecs
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from benchmarks.peers import CAMERAS, in_this_process
from benchmarks.test_lerobot import FOOTAGE, filmed
from benchmarks.workload import BATCH, check_targets, drain, race, record
from fastpipe import ChunkDataset, ChunkLoader, cycle
from fastpipe.selfcheck.timing.naive import NaiveDataset, loader_with_workers
from fastpipe.support.cpus import usable_cores
from tests.formats import lerobot_sets as sets
from tests.formats.helpers import edit_json, write_group, write_v2

pytestmark = [
    pytest.mark.skipif(not FOOTAGE.is_dir(), reason="the footage (../shared/data) is absent"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
FRAME, FRAMES, CHUNK, DIFFERENT = (480, 640, 3), 2000, 100, 5
EPISODES, EPISODE_FRAMES = 20, 250
EXACT, CHUNKS, NAIVE = "shuffle=True", 'shuffle="chunks"', "DataLoader"
CODECS = {
    "Blosc LZ4": (numcodecs.Blosc("lz4"), {(EXACT, NAIVE): 150}),
    "zstd": (numcodecs.Zstd(), {(EXACT, NAIVE): 25}),
}


def footage(count):
    frames = []
    for episode in range(2):
        with av.open(str(filmed(episode))) as video:
            frames += islice(video.decode(video=0), count - len(frames))
    return frames


def write_store(path, codec):
    if not (path / ".zgroup").exists():
        frames = np.stack(
            [frame.to_ndarray(format="rgb24") for frame in footage(DIFFERENT * CHUNK)]
        )
        first = write_v2(path / CAMERAS[0], frames, (CHUNK, *FRAME), codec)
        edit_json(first / ".zarray", shape=(FRAMES, *FRAME))
        for camera in CAMERAS:
            (path / camera).mkdir(exist_ok=True)
            links = {f"{n}.0.0.0": f"{n % DIFFERENT}.0.0.0" for n in range(FRAMES // CHUNK)}
            for name, original in {".zarray": ".zarray", **links}.items():
                if not (path / camera / name).exists():
                    os.link(first / original, path / camera / name)
        write_group(path)
    for number in range(DIFFERENT):
        (path / CAMERAS[0] / f"{number}.0.0.0").read_bytes()  # into the page cache
    return str(path)


def naive_rate(dataset):
    """Of single samples, since a batch would take many seconds."""
    cores = usable_cores()
    with closing(cycle(loader_with_workers(dataset, 1, True, cores, pins=False))) as samples:
        drain(islice(samples, cores))
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < 2:
            drain(islice(samples, cores))
            count += cores
        return count / (time.perf_counter() - began)


@pytest.mark.parametrize("name", CODECS)
def test_zarr(benchmark, store_folder, name):
    codec, targets = CODECS[name]
    store = write_store(store_folder / f"large-{codec.codec_id}.zarr", codec)
    memory = len(CAMERAS) * FRAMES * int(np.prod(FRAME)) // 5
    settings = {"store": store, "keys": CAMERAS, "windows": {}, "batch": BATCH, "memory": memory}
    with (
        in_this_process("fastpipe", settings) as exact,
        in_this_process("fastpipe", settings | {"shuffle": "chunks"}) as chunks,
    ):
        naive = partial(naive_rate, NaiveDataset(ChunkDataset(store)))
        contenders = {NAIVE: naive, EXACT: exact, CHUNKS: chunks}
        title = f"Four cameras in Zarr, {name}"
        rates = race(benchmark, title, contenders, dict.fromkeys(contenders, 0), (EXACT, CHUNKS))
    check_targets(rates, targets)


@pytest.mark.parametrize("name", CODECS)
def test_first_batch(benchmark, store_folder, name):
    codec = CODECS[name][0]
    store = write_store(store_folder / f"large-{codec.codec_id}.zarr", codec)

    def first_batch():
        with ChunkLoader(
            store, BATCH, True, memory=FRAMES * 4 * int(np.prod(FRAME)) // 5
        ) as loader:
            next(iter(loader))

    benchmark.pedantic(first_batch, rounds=1)
    record(benchmark, "Opening, and the first batch of an exact shuffle", name, alone=True)
    assert name != "Blosc LZ4" or benchmark.stats.stats.max < 1


class Seeking:
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return EPISODES * EPISODE_FRAMES

    def __getitem__(self, index):
        episode, wanted = divmod(index, EPISODE_FRAMES)
        with av.open(str(sets.v2_video(self.root, episode))) as video:
            video.streams.video[0].thread_count = 1
            frame = next(islice(video.decode(video=0), wanted, None))
            # PyAV's own converter keeps threads, which a forked worker would wait for in vain.
            return VideoReformatter().reformat(frame, format="rgb24", threads=1).to_ndarray()


def test_video_with_few_keyframes(benchmark, tmp_path):
    lengths, shown = [EPISODE_FRAMES] * EPISODES, dict.fromkeys(range(EPISODES), (0,))
    root = sets.write_dataset(tmp_path, "v2.1", lengths=lengths, filmed=shown)
    with av.open(str(clip := root / "clip.mp4"), "w") as file:
        options = {"g": str(EPISODE_FRAMES), "sc_threshold": "0", "preset": "veryfast"}
        stream = file.add_stream("libx264", sets.FPS, options=options)
        stream.height, stream.width, _ = FRAME
        for number, frame in enumerate(footage(EPISODE_FRAMES)):
            frame = av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"), format="rgb24")
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    for episode in range(EPISODES):
        sets.v2_video(root, episode).write_bytes(clip.read_bytes())
    memory = sum(lengths) * int(np.prod(FRAME)) // 5
    with in_this_process(
        "fastpipe_on_video", {"root": str(root), "batch": BATCH, "memory": memory}
    ) as ours:
        contenders = {NAIVE: partial(naive_rate, Seeking(root)), EXACT: ours}
        title = "H.264 with a keyframe every 250 frames"
        rates = race(benchmark, title, contenders, dict.fromkeys(contenders, 0), [EXACT])
    check_targets(rates, {(EXACT, NAIVE): 20})
