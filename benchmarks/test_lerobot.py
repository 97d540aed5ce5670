"""LeRobot.

The data is a real robot's 640x480 AV1 footage, repeated without new encoding into v3.0 datasets. A
sample has 50 actions, and one uint8 frame from one camera or two from each of three. Batches of 32
are shuffled, and `memory` holds a third of the decoded frames. Rows with `decoded_dir` time later
epochs.

The rival is LeRobot 0.7.1, which `make lerobot` installs, with `return_uint8=True` and the best of
several worker counts. It resizes with torchvision where we resize. Decoding in order is PyAV on
every core, doing nothing but decode to RGB. Rates are medians of two to five alternate rounds.

lerobot-train runs as it is, with forked workers, and through the manual's launcher. It takes
batches of 8 from one camera: of 1,000 episodes, or of 8 with image transforms. Its policy is one
linear layer, and torch has one thread, as under torchrun. That step runs on the cores that also
decode. The first third of the steps, in which both loaders open the videos, is not counted.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from av.video.reformatter import VideoReformatter

from benchmarks.workload import drain, record, seconds, touch_memory
from fastpipe import ChunkLoader, LeRobotDataset
from fastpipe.support.cpus import usable_cores
from tests.formats import lerobot_sets as sets

CHECKOUT = Path(__file__).resolve().parents[1]
PYTHON = CHECKOUT / ".tools/lerobot/bin/python"
FOOTAGE = CHECKOUT.parent / "shared/data/lerobot/g1-v2.1"
FILMED = "observation.images.cam_high"
BATCH, RIVAL_SECONDS, SMALL = 32, 1.0, (224, 224)
TABLE = "LeRobot datasets: 640x480 AV1, batch 32, shuffled, in a third of the memory that they need"
CASES = pytest.mark.parametrize(("cameras", "frames"), [(1, 1), (3, 2)])

pytestmark = [
    pytest.mark.skipif(not FOOTAGE.is_dir(), reason="the footage (../shared/data) is absent"),
    pytest.mark.filterwarnings("ignore:.*To be faster:fastpipe.FastpipeWarning"),
]


def filmed(episode):
    return FOOTAGE / f"videos/chunk-000/{FILMED}/episode_{episode % 2 + 1:06d}.mp4"


def write_footage(root, episodes, cameras, per_file=50):
    """A v3.0 dataset of the footage's two episodes, over and over, with no new encoding."""
    names = [f"observation.images.camera{number}" for number in range(cameras)]
    originals = [pq.read_table(path) for path in sorted(FOOTAGE.glob("data/*/*.parquet"))]
    per_file, videos = min(episodes, per_file), [filmed(n).read_bytes() for n in (0, 1)]
    times = sets.join_videos(joined := root / "joined.mp4", videos * (per_file // 2))
    tables, rows, first = [], [], 0
    for number in range(episodes):
        table, (file, place) = originals[number % 2], divmod(number, per_file)
        table = sets.with_column("episode_index", np.full(len(table), number))(table)
        tables.append(sets.with_column("index", np.arange(len(table)) + first)(table))
        row = {"episode_index": number, "tasks": ["pick"], "length": len(table)}
        row |= {"data/chunk_index": 0, "data/file_index": 0}
        row |= {"dataset_from_index": first, "dataset_to_index": (first := first + len(table))}
        for name in names:
            own = {"chunk_index": 0, "file_index": file}
            own |= {"from_timestamp": times[place], "to_timestamp": times[place + 1]}
            row |= {f"videos/{name}/{key}": value for key, value in own.items()}
            if not place:
                (folder := root / f"videos/{name}/chunk-000").mkdir(parents=True, exist_ok=True)
                os.link(joined, folder / f"file-{file:03d}.mp4")
        rows.append(row)
    sets.write_table(sets.v3_table(root, 0), tables)
    sets.write_table(sets.v3_episodes(root), [pa.Table.from_pylist(rows)])
    # LeRobot wants the text as pandas' index.
    index = {"index_columns": ["task"], "column_indexes": [], "columns": []}
    index["columns"] = [
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ]
    tasks = pa.table({"task_index": [0], "task": ["pick"]}, metadata={"pandas": json.dumps(index)})
    sets.write_table(root / "meta/tasks.parquet", [tasks])
    original = LeRobotDataset("g1", FOOTAGE).meta
    features, stats = dict(original.info["features"]), dict(original.stats)
    features |= dict.fromkeys(names, features.pop(FILMED))
    stats |= dict.fromkeys(names, stats.pop(FILMED))
    (root / "meta/stats.json").write_text(json.dumps(stats, default=np.ndarray.tolist))
    info = {"codebase_version": "v3.0", "fps": 30, "features": features, **sets.V3_PATHS}
    info |= {"total_episodes": episodes, "total_frames": first, "total_tasks": 1}
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.fixture(scope="module")
def footage(store_folder):
    def find(episodes, cameras):
        root = store_folder / f"lerobot-{episodes}x{cameras}"
        if not (root / "meta/info.json").exists():
            shutil.rmtree(root, ignore_errors=True)
            write_footage(root, episodes, cameras)
        return str(root)

    return find


class LeRobot:
    """Calls functions of lerobot_itself.py, whose imports are paid for once."""

    def __init__(self, process):
        self._process, self.best_workers = process, cache(self._best_workers)

    def __call__(self, name, **arguments):
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def _best_workers(self, root):
        counts = {0, usable_cores() // 2, usable_cores(), usable_cores() * 3 // 2} - {1}
        return max(counts, key=lambda n: self("rate", seconds=RIVAL_SECONDS, workers=n, root=root))


@pytest.fixture(scope="module")
def lerobot(store_folder):
    if not PYTHON.exists():
        pytest.skip("LeRobot is not installed at .tools/lerobot: run `make lerobot`")
    home = str(store_folder / "huggingface")
    settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": home, "PYTHONPATH": str(CHECKOUT)}
    settings["HF_LEROBOT_HOME"] = f"{home}/lerobot"
    with subprocess.Popen(
        [PYTHON, "-m", "benchmarks.lerobot_itself"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | settings,
    ) as process:
        yield LeRobot(process)


def decoding_in_order(cameras):
    """Samples a second if all cores do nothing but decode to RGB, each from a video's start."""

    def decode(_):
        converter, count = VideoReformatter(), 0
        with av.open(str(filmed(0))) as container:
            container.streams.video[0].thread_count = 1
            for frame in container.decode(video=0):
                converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                count += 1
        return count

    counts = []
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        taken = seconds(lambda: counts.extend(pool.map(decode, range(cores))))
    return sum(counts) / cameras / taken


def timestamps(cameras, frames):
    history = {f"observation.images.camera{n}": [-1 / 30, 0] for n in range(cameras * (frames > 1))}
    return {"action": [step / 30 for step in range(50)], **history}


@pytest.fixture
def compare(benchmark, lerobot, footage, cameras, frames):
    def run(label, episodes=2, rounds=2, resize=None, **arguments):
        """Our rate over each rival's: the median of alternate rounds."""
        root = footage(episodes, cameras)
        times = timestamps(cameras, frames)
        dataset = LeRobotDataset(
            "g1", root, delta_timestamps=times, return_uint8=True, resize=resize
        )
        memory = len(dataset) * cameras * np.prod(resize or (480, 640))  # a third of the frames
        loader = ChunkLoader(dataset, BATCH, shuffle=True, memory=int(memory), **arguments)
        workers = lerobot.best_workers(footage(2, cameras))
        theirs = {"root": root, "workers": workers, "delta_timestamps": times, "resize": resize}
        rivals = {
            "LeRobot": lambda: lerobot("rate", seconds=RIVAL_SECONDS, **theirs),
            "Decoding in order": lambda: decoding_in_order(cameras),
        }
        own, others = [], {name: [] for name in rivals}

        def run_rivals():
            for name, rival in rivals.items():
                others[name].append(rival())

        def run_ours():
            """Whole epochs, since an epoch's first samples cost more than its last."""
            times = []
            while sum(times) < RIVAL_SECONDS / 2:
                times.append(seconds(lambda: drain(loader)))
            own.append(len(dataset) * len(times) / sum(times))

        with loader:
            if arguments:
                drain(loader)
            benchmark.pedantic(run_ours, setup=run_rivals, rounds=rounds)
        ratios = {name: median(own) / median(rates) for name, rates in others.items()}
        columns = {"LeRobot's workers": str(workers)}
        case = f"{label}: {cameras} camera(s), {frames} frame(s)"
        record(benchmark, TABLE, case, rate=median(own), against=ratios, columns=columns)
        return ratios

    return run


@pytest.fixture
def decoded_dir(store_folder):
    yield store_folder / "lerobot-decoded"
    shutil.rmtree(store_folder / "lerobot-decoded", ignore_errors=True)


@CASES
def test_no_disk_cache(compare, cameras):
    episodes, rounds = (4, 5) if cameras == 1 else (2, 2)  # one frame lies close to the floor
    ratios = compare("No disk cache", episodes, rounds)
    assert ratios["LeRobot"] >= 1.7 and ratios["Decoding in order"] >= 0.85, ratios


@CASES
@pytest.mark.parametrize(("resize", "over_lerobot", "over_floor"), [(None, 12, 8), (SMALL, 50, 35)])
def test_decoded_dir(compare, decoded_dir, resize, over_lerobot, over_floor):
    label = "decoded_dir" + ", 224x224" * bool(resize)
    ratios = compare(label, rounds=3, resize=resize, decoded_dir=decoded_dir)
    assert ratios["LeRobot"] >= over_lerobot and ratios["Decoding in order"] >= over_floor, ratios


@pytest.mark.parametrize(("augments", "episodes", "steps"), [(False, 1000, 90), (True, 8, 12)])
def test_lerobot_train(benchmark, lerobot, footage, tmp_path, augments, episodes, steps):
    options = (
        f"--dataset.repo_id=bench/g1 --dataset.root={footage(episodes, 1)} "
        f"--dataset.image_transforms.enable={augments} --steps={steps} "
        f"--output_dir={tmp_path}/out --save_checkpoint=false "
        "--policy.type=tiny --policy.device=cpu --policy.push_to_hub=false --trackio.enable=false "
        f"--num_workers={lerobot.best_workers(footage(2, 1))} "
        "--dataloader_multiprocessing_context=fork "
        '--policy.normalization_mapping={"ACTION":"MEAN_STD"}'
    ).split()
    times = {"lerobot": [], "fastpipe": []}

    def one_round():
        for loader, own in times.items():
            each = lerobot("train", loader=loader, log=str(tmp_path / "log"), options=options)
            own.append(np.mean(each[steps // 3 :], 0))

    benchmark.pedantic(one_round, rounds=2 if augments else 3)
    rows = []
    for label, own in zip(("As it is", "Through the launcher"), times.values(), strict=True):
        parts = np.median(own, 0)
        wait = f"{parts[0] * 1000:.1f} ms, or {parts[0] / parts.sum():.0%} of a step"
        rows.append({"label": label, "rate": 8 / parts.sum(), "columns": {"Wait for data": wait}})
    title = "lerobot-train" + " with its default image transforms" * augments
    record(benchmark, title, "", rows=rows)
    least = 0.9 if augments else 1  # with transforms, the launcher keeps the trainer's loader
    assert rows[1]["rate"] >= least * rows[0]["rate"], rows


def test_opening(benchmark, lerobot, footage):
    root, theirs = footage(1000, 1), []

    def first_batch():
        with ChunkLoader(LeRobotDataset("g1", root, return_uint8=True), BATCH, True) as loader:
            next(iter(loader))

    def run_rival():  # its first round fills its cache of the tables, and is not counted
        theirs.append(min(lerobot("first_batch", root=root, workers=n) for n in (0, 2)))
        touch_memory()

    benchmark.pedantic(first_batch, setup=run_rival, rounds=5, warmup_rounds=1)
    rival = median(theirs[1:])
    label = "1,000 episodes, to the first shuffled batch"
    against = {"LeRobot": rival / benchmark.stats["median"]}
    record(benchmark, "Opening a LeRobot dataset", label, against=against)
    assert benchmark.stats["median"] <= rival


# In a process of its own, where neither freed memory nor LeRobot's counts.
WATCHED_EPOCH = """
import sys, av, pyarrow.compute, pyarrow.parquet
from fastpipe import ChunkLoader, LeRobotDataset
from fastpipe.selfcheck.timing.measure import MemoryWatch
with MemoryWatch() as watch:
    dataset = LeRobotDataset("g1", sys.argv[1], return_uint8=True)
    for batch in ChunkLoader(dataset, 32, shuffle=True, memory=int(sys.argv[2])):
        pass
print(watch.peak_bytes)
"""


def test_memory_over_many_files(benchmark, tmp_path):
    files, length, memory = 1000, 2, 2**29
    root = sets.write_dataset(
        tmp_path, "v2.1", lengths=[length] * files, filmed=dict.fromkeys(range(files), (0,))
    )
    with av.open(str(filmed(0))) as whole, av.open(str(clip := root / "clip.mp4"), "w") as short:
        stream = short.add_stream_from_template(whole.streams.video[0], opaque=True)
        for packet, _ in zip(whole.demux(video=0), range(length), strict=False):
            packet.stream = stream
            short.mux(packet)
    for episode in range(files):
        shutil.copy(clip, sets.v2_video(root, episode))

    command = [sys.executable, "-c", WATCHED_EPOCH, str(root), str(memory)]
    peak = int(benchmark.pedantic(lambda: subprocess.check_output(command), rounds=1))
    columns = {"Peak memory": f"{peak / 2**20:,.0f} MiB"}
    label = "1,000 video files, memory=512MiB"
    record(benchmark, "Memory for a LeRobot dataset", label, columns=columns, timed=False)
    # As for any format, the batches in flight and the one in hand come on top, and so does a
    # tenth for the threads. The decoders and the files' indexes must fit in that tenth.
    batches = (min(usable_cores() + 1, 6) + 1) * BATCH * 480 * 640 * 3
    assert peak <= 1.1 * memory + batches
