"""Real Lightning, Accelerate and torchrun."""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from fastpipe import GPUPrefetcher, Mix
from tests.loaders.stages import STAGES, assert_same, make_stage, numbers
from tests.processes import LOOPBACK, needs_torchrun

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(make, folder, stop_at=None, resume=None, estimates=False, **trainer_arguments):
    """The training batches of three epochs, and the validation samples."""
    lightning = pytest.importorskip("lightning")
    trained, validated = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, _):
            if len(trained) == stop_at:
                raise InterruptedError
            trained.append(batch)
            return self.weight * batch["number"].float().mean()

        def validation_step(self, batch, _):
            validated.extend(batch["number"].tolist())

        def configure_optimizers(self):
            assert not estimates or self.trainer.estimated_stepping_batches == 15
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "last", enable_version_counter=False, **trainer_arguments
    )
    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        callbacks=[saver],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(Module(), make(40), make(10, shuffle=False), ckpt_path=resume)
    except InterruptedError:
        assert stop_at is not None
    return trained, validated


def three_epochs(make):
    loader = make(40)
    return [batch for _ in range(3) for batch in loader]


def test_lightning_shuffles_anew_and_validates(make, tmp_path):
    trained, validated = fit(make, tmp_path)
    assert_same(trained, three_epochs(make))
    assert validated == list(range(10)) * 4  # a sanity check, then one pass an epoch


@pytest.mark.parametrize(
    ("stop_at", "saving", "kept"),
    [
        (7, {"every_n_train_steps": 1}, 7),
        (10, {"every_n_train_steps": 1}, 10),
        (7, {"every_n_epochs": 1}, 5),
        (7, {"save_on_train_epoch_end": True}, 5),
    ],
)
def test_lightning_resumes(make, tmp_path, stop_at, saving, kept):
    fit(make, tmp_path, stop_at, **saving)
    trained, _ = fit(make, tmp_path, resume=tmp_path / "last.ckpt", **saving)
    assert_same(trained, three_epochs(make)[kept:])


@pytest.mark.parametrize("stop_at", [2, 7])
@pytest.mark.parametrize("make", ["whole stack"], indirect=True)
def test_lightning_resumes_after_estimating_its_steps(make, tmp_path, stop_at):
    """This needs the entry points of the installed package."""
    arguments = {"estimates": True, "every_n_train_steps": 1}
    fit(make, tmp_path, stop_at, **arguments)
    trained, _ = fit(make, tmp_path, resume=tmp_path / "last.ckpt", **arguments)
    assert_same(trained, three_epochs(make)[stop_at:])


@pytest.mark.parametrize("make", ["preloaded"], indirect=True)
def test_lightning_resumes_a_bare_weighted_mix_and_validates_on_one(make, tmp_path):
    def mixed(size, **arguments):
        return Mix([make(size, **arguments), make(10)], weights=[1, 1], steps=5, seed=0)

    fit(mixed, tmp_path, 7, every_n_train_steps=1)
    trained, _ = fit(mixed, tmp_path, resume=tmp_path / "last.ckpt", every_n_train_steps=1)
    assert_same(trained, three_epochs(mixed)[7:])


@pytest.mark.parametrize("make", ["kept", "mix"], indirect=True)
def test_lightning_keeps_a_drawn_seed_between_epochs_and_lets_the_loader_change(make, tmp_path):
    def seeded(torch_seed, **settings):
        def made(size, **arguments):
            torch.manual_seed(torch_seed)
            return make(size, seed=None, **settings, **arguments)

        return made

    fit(seeded(1), tmp_path, 7, every_n_epochs=1)
    resume = {"resume": tmp_path / "last.ckpt", "every_n_epochs": 1}
    assert_same(fit(seeded(2), tmp_path / "a", **resume)[0], three_epochs(seeded(1))[5:])
    assert len(fit(seeded(2, batch_size=20), tmp_path / "b", **resume)[0]) == 4


def test_fabric_saves_and_resumes_a_loader(make, tmp_path):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    killed, resumed = make(40), make(40)
    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        fabric.setup_dataloaders(killed)
    before = [*killed, *islice(killed, 2)]
    fabric.save(tmp_path / "saved", {"loader": killed})
    fabric.load(tmp_path / "saved", {"loader": resumed})
    assert_same([*before, *resumed, *resumed], three_epochs(make))


def test_a_wrapper_counts_with_fabrics_loader_and_resumes_it():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")

    def build():
        plain = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 1, 0))
        return GPUPrefetcher(fabric.setup_dataloaders(plain), "cpu")

    killed, resumed = build(), build()
    list(killed)
    for epoch in (1, 2):
        batches = iter(killed)
        list(islice(batches, 3))
        assert (killed.state_dict()["epoch"], killed.state_dict()["batch"]) == (epoch, 3)
    resumed.load_state_dict(killed.state_dict())
    sampler = DistributedSampler(range(8), 1, 0)
    sampler.set_epoch(2)
    assert next(iter(resumed)).tolist() == next(batches).tolist() == list(sampler)[6:]


def test_skip_first_batches_is_refused_with_the_way_to_resume(make):
    accelerate = pytest.importorskip("accelerate")
    foreign = GPUPrefetcher(DataLoader(range(8)), "cpu")
    for loader in (make(), make(shuffle=False, sampler=range(9)), foreign):
        assert getattr(loader, "multiprocessing_context", None) is None
        with pytest.raises(TypeError, match=r"loader\.skip"):
            accelerate.Accelerator(cpu=True).skip_first_batches(loader, 1)


@pytest.mark.parametrize("stop_at", [2, 5])
def test_accelerate_leaves_the_loader_alone_and_resumes_it(make, tmp_path, stop_at):
    accelerate = pytest.importorskip("accelerate")

    def prepared():
        accelerator, loader = accelerate.Accelerator(cpu=True), make(40)
        assert accelerator.prepare(torch.nn.Linear(1, 1), loader)[1] is loader
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepared()
    before = list(islice(loader, stop_at))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    after = list(loader) + list(loader)
    assert_same(before + after, three_epochs(make)[: 10 if stop_at < 5 else 15])


def test_accelerate_steps_the_optimiser_at_an_epochs_last_batch(make):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    loader, stepped = make(40), []
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                stepped.append(accelerator.sync_gradients)
    assert stepped == [False, True, False, True, True] * 2
    assert not accelerator.gradient_state.in_dataloader


@needs_torchrun
def test_torchrun_with_ddp_lightning_and_accelerate(stores, tmp_path):
    pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    store = stores(75, 4)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launch, "-m", "tests.loaders.ranks", store, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | LOOPBACK,
        check=True,
        timeout=300,
    )
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("drawn before the group", "drawn in the group", "uneven"):
        assert sorted({*results[0][name], *results[1][name]}) == list(range(75)), name
    assert len(results[0]["uneven"] + results[1]["uneven"]) == 75
    assert sorted(results[0]["refused"] + results[1]["refused"]) == ["bare", "batched"]
    assert results[0]["gathered, shuffle=False"] == list(range(75))
    assert sorted(results[0]["gathered, shuffle=True"]) == list(range(75))
    assert results[0]["seeds"] == results[1]["seeds"] != [0, 0]
    assert results[0]["weights"] == results[1]["weights"]
    for name, kind in [
        *zip(STAGES, STAGES, strict=True),
        ("lightning", "whole stack"),
        ("accelerate", "streamed"),
        ("fabric", "prefetched"),
    ]:
        for rank, result in enumerate(results):
            alone = make_stage(kind, store, 8, True, rank=rank, world_size=2)
            expected = numbers(alone) + numbers(alone)
            # Under an Accelerator, the ranks' last batches are shared out again.
            for part in [slice(None)] if name in STAGES else [slice(32), slice(38, 70)]:
                assert result[name][part] == expected[part], name
        assert {*results[0][name][:38], *results[1][name][:38]} == set(range(75))
