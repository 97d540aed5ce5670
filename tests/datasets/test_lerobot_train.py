"""Against LeRobot itself. `make test-lerobot` runs this in LeRobot's environment."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("lerobot", reason="run `make test-lerobot`")

from lerobot import datasets, transforms
from lerobot.datasets.video_utils import decode_video_frames
from lerobot.policies import make_policy, make_pre_post_processors

import fastpipe
from tests.datasets import lerobot_trainer
from tests.formats import lerobot_sets as sets

LENGTHS, DROPPED, BATCH, STEPS, SAVED = (12, 15, 11, 14, 13, 10), 2, 5, 22, 3
CAMERAS = sets.CAMERA, "observation.images.wrist"
ENDS = np.cumsum(LENGTHS)
# The last episode of each of the two tasks is held out.
TRAINED = [row for n in range(4) for row in range(ENDS[n] - LENGTHS[n], ENDS[n] - DROPPED)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Recorded by LeRobot, with one camera in videos and one in images."""
    features = {
        name: {"dtype": dtype, "shape": (64, 80, 3), "names": ["height", "width", "channels"]}
        for name, dtype in zip(CAMERAS, ("video", "image"), strict=True)
    }
    for name in ("action", "observation.state"):
        features[name] = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    root = tmp_path_factory.mktemp("lerobot") / "me/pick"
    recorder, random = datasets.LeRobotDataset.create("me/pick", 30, features, root), np.random
    random.seed(0)
    for number, rows in enumerate(np.split(np.arange(ENDS[-1]), ENDS[:-1])):
        for row in rows:
            frame = {name: random.rand(2).astype("f4") for name in features if name not in CAMERAS}
            frame |= dict.fromkeys(CAMERAS, sets.frame_of(row))
            recorder.add_frame(frame | {"task": sets.TASKS[number % 2]})
        recorder.save_episode(parallel_encoding=False)
    recorder.finalize()
    return root


def train(loader, ranks, folder, options):
    """Each rank's log."""
    launch = []
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            launch += ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    done = subprocess.run(
        [sys.executable, *launch, "-m", lerobot_trainer.__name__, loader, folder, *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LOG_CHECKSUMS": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not done.returncode and "FastpipeWarning" not in done.stderr, done.stderr
    return [json.loads(Path(f"{folder}.{rank}").read_text()) for rank in range(ranks)]


def train_both(root, ranks, tmp_path, *more):
    options = (
        f"--dataset.repo_id=me/pick --dataset.root={root} --dataset.eval_split=0.3 "
        f"--policy.type=tiny --policy.frames=2 --policy.drop_n_last_frames={DROPPED} "
        f"--policy.device=cpu --policy.push_to_hub=false --batch_size={BATCH} --steps={STEPS} "
        f"--save_freq={SAVED} --eval_steps=10 --max_eval_samples=18 --num_workers=0 "
        "--trackio.enable=false"
    ).split()
    for loader in ("lerobot", "fastpipe"):
        folder = tmp_path / loader
        yield train(loader, ranks, folder, [*options, *more, f"--output_dir={folder}"])


def test_the_launcher_leaves_image_transforms_in_the_trainers_workers(root, tmp_path):
    more = "--dataset.image_transforms.enable=true", "--num_workers=2", "--steps=10"
    theirs, ours = train_both(root, 1, tmp_path, *more)
    assert ours == theirs


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_launcher_trains_evaluates_and_resumes_as_lerobot_train_does(root, tmp_path, ranks):
    theirs, ours = train_both(root, ranks, tmp_path)
    assert ranks > 1 or ours == theirs
    epoch, evaluation = -(-len(TRAINED) // (BATCH * ranks)), 4 // ranks  # in steps
    for own, other in zip(ours, theirs, strict=True):
        assert own[: epoch - 1] == other[: epoch - 1]
        for is_trained, length, count in (
            (True, epoch, STEPS),
            (False, evaluation, 2 * evaluation),
        ):
            pairs = [it for it in zip(own, other, strict=True) if ("loss" in it[0]) == is_trained]
            assert len(pairs) == count
            # Accelerate fills the ranks' last batches with repeats, and we share out what is left.
            del pairs[length - 1 :: length]
            assert all(one["checksums"] == two["checksums"] for one, two in pairs)

    steps = [[line["index"] for line in log if "loss" in line] for log in ours]
    rows = [row for step in zip(*steps, strict=True) for batch in step for row in batch]
    first, second = rows[: len(TRAINED)], rows[len(TRAINED) : 2 * len(TRAINED)]
    assert sorted(first) == sorted(second) == TRAINED and first != second

    # In the middle of the second epoch on one rank, and of the third on two.
    step = 4 * SAVED
    saved = tmp_path / f"fastpipe/checkpoints/{step:06d}/pretrained_model/train_config.json"
    resume = [f"--config_path={saved}", "--resume=true", "--save_checkpoint=false"]
    for rank, log in enumerate(train("fastpipe", ranks, tmp_path / "resumed", resume)):
        assert sum("loss" in line for line in log) == STEPS - step
        assert log == ours[rank][-len(log) :]


def test_the_manuals_before_and_after_train_act_to_the_same_losses(root):
    def losses(program):
        program = program.replace('"me/pick"', f'"me/pick", {str(root)!r}')
        exec(program.replace("shuffle=True", "shuffle=False").replace("=2)", "=0)"), made := {})
        meta, batches = made["dataset"].meta, iter(made["loader"])
        torch.manual_seed(0)
        config = lerobot_trainer.ACTConfig(
            chunk_size=10,
            n_action_steps=10,
            dim_model=64,
            dim_feedforward=128,
            pretrained_backbone_weights=None,
            device="cpu",
        )
        policy = make_policy(config, ds_meta=meta).train()
        prepare, _ = make_pre_post_processors(config, dataset_stats=meta.stats)
        optimizer = torch.optim.AdamW(policy.parameters(), 1e-4)
        for _ in range(3):
            loss, _ = policy(prepare(next(batches)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    theirs, ours = (list(losses(it)) for it in (lerobot_trainer.BEFORE, lerobot_trainer.AFTER))
    assert ours == pytest.approx(theirs, 1e-4) and len(set(ours)) == 3


def test_a_seed_gives_lerobots_own_augmentation_and_metadata(root):
    augment = transforms.ImageTransforms(transforms.ImageTransformsConfig(enable=True))
    theirs, ours = (
        library.LeRobotDataset(
            "me/pick",
            root,
            [4, 1, 3],
            episode_filter=lambda episode: episode["length"] > 13,
            image_transforms=augment,
            delta_timestamps={sets.CAMERA: [-1 / 30, 0]},
            return_uint8=True,
        )
        for library in (datasets, fastpipe)
    )
    batches = []
    for loader in (torch.utils.data.DataLoader(theirs, 29), fastpipe.ChunkLoader(ours, 29)):
        batch = iter(loader)
        torch.manual_seed(0)
        batches.append(lerobot_trainer.checksums(next(batch)))
    assert batches[0] == batches[1]
    for name in ("episodes", "absolute_to_relative_idx", "num_frames", "num_episodes"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert torch.equal(ours.hf_dataset[20]["action"], theirs.hf_dataset[20]["action"])
    for name in ("repo_id", "root", "camera_keys", "total_tasks", "has_language_columns"):
        assert getattr(ours.meta, name) == getattr(theirs.meta, name)
    assert ours.meta.tasks.index == list(theirs.meta.tasks.index)
    assert list(ours.meta.episodes) == list(theirs.meta.episodes)
    assert ours.meta.episodes.to_pandas()["length"].tolist() == list(LENGTHS)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("matrix", [(-1, 0, 0, -1), (0, 1, -1, 0), (0, -1, 1, 0)])
def test_a_turned_video_gives_the_frames_of_lerobots_backend(tmp_path, matrix, backend):
    root = sets.write_dataset(tmp_path, "v2.1", (13,))
    sets.mark_as_turned(video := sets.v2_video(root, 0), *matrix)
    ours = fastpipe.LeRobotDataset("me/pick", root, video_backend=backend, return_uint8=True)
    (theirs,) = decode_video_frames(video, [5 / 30], 1e-4, backend, return_uint8=True)
    assert torch.equal(ours[5][sets.CAMERA], theirs)
