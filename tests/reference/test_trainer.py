import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fastpipe import ChunkDataset, to_zarr
from fastpipe.reference import DiTPolicy, TrainingStep, make_robot_store, train
from fastpipe.reference.__main__ import main
from fastpipe.reference.checkpoint import load_checkpoint
from fastpipe.reference.features import cached_features
from tests.processes import LOOPBACK, needs_torchrun, run_fresh
from tests.reference.small import random_batch, small_policy

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_version_1.pt"
SETTINGS = {"batch_size": 8, "learning_rate": 1e-3, "device": "cpu"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("robot") / "robot.zarr"
    return make_robot_store(path, 35, image_size=16, episode_frames=12)


@pytest.fixture
def dataset(store):
    return ChunkDataset(store, windows={"action": range(50)}, pad=True)


@pytest.mark.parametrize("stop", [3, 4], ids=["within an epoch", "at its end"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, dataset, stop):
    unbroken, resumed = small_policy(), small_policy()
    expected = train(unbroken, dataset, steps=7, **SETTINGS).losses
    file = tmp_path / "new folder" / "run.pt"
    before = train(small_policy(), dataset, steps=stop, checkpoint=file, **SETTINGS).losses
    after = train(resumed, dataset, steps=7, checkpoint=file, **SETTINGS).losses
    assert before + after == expected
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert train(resumed, dataset, steps=7, checkpoint=file, **SETTINGS).losses == []


def test_a_crash_leaves_the_last_periodic_checkpoint(tmp_path, dataset):
    policy, file, calls = small_policy(), tmp_path / "run.pt", iter(range(5, -1, -1))
    policy.register_forward_hook(lambda *_: 1 / next(calls) and None)
    with pytest.raises(ZeroDivisionError):
        train(policy, dataset, steps=9, checkpoint=file, checkpoint_every=2, **SETTINGS)
    assert load_checkpoint(file)["steps"] == 4


def test_a_diverged_run_stops_and_keeps_its_checkpoint(tmp_path, dataset):
    file = tmp_path / "run.pt"
    train(small_policy(), dataset, steps=1, checkpoint=file, **SETTINGS)
    with pytest.raises(ValueError, match="Lower the learning rate"):
        train(
            small_policy(), dataset, steps=4, checkpoint=file, **SETTINGS | {"learning_rate": 1e30}
        )
    assert load_checkpoint(file)["steps"] == 1


def test_weights_spoiled_by_the_last_update_are_not_saved(tmp_path, dataset):
    file, policy = tmp_path / "run.pt", small_policy()
    train(policy, dataset, steps=1, checkpoint=file, **SETTINGS)
    policy.narrow.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(ValueError, match="Lower the learning rate"):
        train(policy, dataset, steps=2, checkpoint=file, **SETTINGS)
    assert load_checkpoint(file)["steps"] == 1


def test_a_step_in_float32_needs_no_autocast(monkeypatch):
    monkeypatch.delattr(torch, "autocast")  # PyTorch 2.4 has none for MPS, even disabled
    assert TrainingStep(small_policy())(random_batch()).isfinite()


def test_cached_features_train_as_the_frozen_encoder_does(tmp_path, dataset):
    expected = train(small_policy(freeze_encoder=True), dataset, steps=5, **SETTINGS).losses
    for encoder_calls in (1, 0):
        policy, calls = small_policy(freeze_encoder=True), []
        policy.encoder.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        losses = train(policy, dataset, steps=5, cache_dir=tmp_path, **SETTINGS).losses
        assert losses == pytest.approx(expected, rel=1e-4)
        assert len(calls) == encoder_calls


@pytest.mark.parametrize("episode", [0, 1])
def test_cached_features_keep_a_selection_of_samples(tmp_path, store, episode):
    whole = ChunkDataset(store, windows={"action": range(50)}, pad=True, masks=False)
    first = int([0, *whole.episode_ends][episode])  # an episode that is passed over is not stored
    chosen, policy = (
        whole.select([first + 3, first + 4, 34]),
        small_policy(freeze_encoder=True),
    )
    for _ in ("written", "found"):
        cached = cached_features(policy, chosen, tmp_path, torch.device("cpu"))
        assert len(cached) == 3 and set(cached[2]) == {"features", "state", "action"}
        assert torch.equal(cached[2]["action"], whole[34]["action"])


def test_other_weights_or_data_never_get_old_features(tmp_path, dataset):
    policy = small_policy(freeze_encoder=True)
    train(policy, dataset, steps=0, cache_dir=tmp_path, **SETTINGS)
    train(policy, dataset.split(0.3)[0], steps=0, cache_dir=tmp_path, **SETTINGS)
    policy.encoder.bn1.running_mean[0] += 1e-3
    train(policy, dataset, steps=0, cache_dir=tmp_path, **SETTINGS)
    assert len(list(tmp_path.iterdir())) == 3
    with pytest.raises(ValueError, match="frozen encoder"):
        train(small_policy(), dataset, steps=1, cache_dir=tmp_path)


def test_an_edited_frame_gets_new_features(tmp_path):
    frames, rows = np.zeros((16, 16, 16, 3), np.uint8), np.zeros((16, 14), np.float32)
    policy, found = small_policy(freeze_encoder=True, cameras=["cam"]), []
    for name in ("state", "action"):
        np.save(tmp_path / name, rows)
    for frames[5] in (0, 255):
        np.save(tmp_path / "cam", frames)
        dataset = ChunkDataset(tmp_path, ["cam", "state", "action"])
        for _ in ("written", "found"):
            found.append(cached_features(policy, dataset, tmp_path, torch.device("cpu")))
    assert not torch.equal(found[0][5]["features"], found[2][5]["features"])
    assert len(list(tmp_path.glob("features-*"))) == 2


def test_a_wrong_checkpoint_is_refused_and_kept(tmp_path, dataset):
    train(small_policy(width=16), dataset, steps=1, checkpoint=tmp_path / "other", **SETTINGS)
    torch.save({"fastpipe_checkpoint": 2}, tmp_path / "newer")
    torch.save({"weights": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "text").write_text("precious notes")
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:9000])
    for name, message in {
        "other": "other sizes",
        "newer": "newer fastpipe",
        "foreign": "not a checkpoint",
        "text": "not a checkpoint",
        "cut": "damaged",
    }.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=message):
            train(small_policy(), dataset, steps=2, checkpoint=tmp_path / name, **SETTINGS)
        assert (tmp_path / name).read_bytes() == before


def train_tiny(folder, steps, checkpoint):
    rows = torch.arange(12.0)[:, None]
    frames = rows.view(12, 1, 1, 1).expand(12, 8, 8, 3).byte()
    to_zarr({"cam": frames, "state": rows, "action": -rows}, folder / "tiny.zarr")
    dataset = ChunkDataset(folder / "tiny.zarr", windows={"action": [0, 1]})
    sizes = ("state_size", "action_size", "layers", "heads", "camera_features", "encoder_width")
    policy = DiTPolicy(
        cameras=["cam"], horizon=2, width=2, freeze_encoder=True, **dict.fromkeys(sizes, 1)
    )
    return train(policy, dataset, steps=steps, batch_size=2, device="cpu", checkpoint=checkpoint)


def test_a_checkpoint_of_an_earlier_release_resumes(tmp_path):
    """The fixture is `train_tiny(folder, 2, FIXTURE)`."""
    losses, normalize = train_tiny(tmp_path, 3, shutil.copy(FIXTURE, tmp_path))
    assert len(losses) == 1
    assert normalize.inverse({"action": torch.tensor([-1.0])})["action"] == -11


def test_the_step_compiles_as_one_graph():
    policy, batch = small_policy(), random_batch()
    torch.manual_seed(0)
    expected = policy(batch)
    torch.manual_seed(0)
    torch.testing.assert_close(
        torch.compile(policy, backend="eager", fullgraph=True)(batch), expected
    )


def test_compile_wraps_the_loss(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda loss, mode: lambda batch: loss(batch) * 0)
    assert TrainingStep(small_policy(), compile=True)(random_batch()) == 0


def test_the_command_trains_and_explains_mistakes(tmp_path, store, capsys):
    common = ["--small", "--steps", "2", "--batch-size", "4", "--device", "cpu"]
    main([str(store), *common, "--cameras", "cam1", "--horizon", "3"])
    assert capsys.readouterr().out.startswith("2 steps on cpu")
    for mistake, message in {
        (str(tmp_path / "absent.zarr"),): "there is no store at",
        (str(store), "--cameras", "wrist"): "no array 'wrist'",
        (str(store), "--batch-size", "99"): "batch_size=99",
    }.items():
        with pytest.raises(SystemExit, match="1"):
            main([*common, *mistake])
        assert message in capsys.readouterr().err


@needs_torchrun
def test_torchrun_caches_once_and_its_checkpoint_resumes_alone(tmp_path, store, capsys):
    arguments = [str(store), "--small", "--batch-size", "4", "--device", "cpu"]
    arguments += ["--cache-dir", str(tmp_path / "cache"), "--checkpoint", str(tmp_path / "run.pt")]
    agent = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)  # as torchrun's is
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": agent.port, **LOOPBACK}
    environment |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
    codes, outputs = run_fresh(
        "-m", "fastpipe.reference", *arguments, "--steps", "6", ranks=2, environment=environment
    )
    assert codes == [0, 0]
    assert "".join(outputs).count("6 steps on cpu") == 1
    capsys.readouterr()
    main([*arguments, "--steps", "8"])
    assert capsys.readouterr().out.startswith("2 steps on cpu")
    assert len(list((tmp_path / "cache").iterdir())) == 1
