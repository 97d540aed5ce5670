"""Training after a diagnosis equals training without one, bit for bit."""

import copy
import random
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastpipe
from tests.diagnosis.loops import Training, batches, diagnose


def dataset(size=16):
    return TensorDataset(*batches(1, size)[0])


class Counting(nn.Linear):
    """State that `state_dict` would miss, or that is replaced and not written to."""

    def __init__(self):
        super().__init__(8, 2)
        self.calls, self.previous, self.seen, self.random = 0, None, [], random.Random(0)
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3))

    def forward(self, inputs):
        self.calls += 1
        self.mean = 0.5 * self.mean + inputs.mean()
        noise = random.random() + np.random.rand() + self.random.random() + len(self.seen)
        noise += (self.previous or 0) + getattr(self, "late", 0)
        self.previous = self.late = self.calls
        self.seen.append(inputs)
        return super().forward(inputs) * (self.mean + noise) / self.calls


def outcome(model, steps_before, interlude, **optimizer_options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    training = Training(model and model(), **optimizer_options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.9)
    loader = DataLoader(dataset(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))

    def step(batch):
        training(batch)
        scheduler.step()

    for batch in batches(steps_before):
        step(batch)
    interlude(training, loader, step, [training.optimizer, scheduler])
    gradients = [p.grad if p.grad is None else p.grad.clone() for p in training.model.parameters()]
    for batch in loader:
        step(batch)
    return gradients, training.model.state_dict(), training.optimizer.state_dict()["state"]


def nothing(training, loader, step, holders):
    pass


def a_diagnosis(training, loader, step, holders):
    report = training.diagnose(loader, step, optimizer=holders)
    assert not any("Real steps" in note for note in report.notes)


def an_interruption(training, loader, step, holders):
    calls = count()

    def failing(batch):
        step(batch)
        training.model.eval()
        if next(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        training.diagnose(loader, failing, optimizer=holders)


@pytest.mark.parametrize("interlude", [a_diagnosis, an_interruption])
@pytest.mark.parametrize(
    ("model", "steps_before", "options"),
    [(None, 0, {}), (None, 2, {"fused": True}), (Counting, 0, {}), (Counting, 2, {})],
)
def test_training_goes_on_as_if_nothing_had_happened(model, steps_before, options, interlude):
    expected = outcome(model, steps_before, nothing, **options)
    actual = outcome(model, steps_before, interlude, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_schedulers_and_scalers_come_back_whether_listed_or_not(listed, fails):
    def train(interlude):
        training, schedulers = Training(), torch.optim.lr_scheduler
        optimizer, scaler = training.optimizer, torch.amp.GradScaler("cpu", growth_interval=2)
        phases = [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 9)]
        scheduler = schedulers.SequentialLR(optimizer, phases, [2])
        scheduler.owner = training  # a copy of this would be of no use

        def step(batch, fail=False):
            scaler.scale(training.model(batch[0]).square().mean()).backward()
            scaler.unscale_(optimizer)
            if fail:
                raise ArithmeticError
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), scheduler.step()

        if interlude:
            holders = [optimizer, scheduler, scaler] if listed else optimizer
            with suppress(ArithmeticError):
                training.diagnose(batches(), lambda batch: step(batch, fails), optimizer=holders)
        for batch in batches(4):
            step(batch)
        assert scheduler.owner is training
        return training.model.state_dict(), scaler.get_scale(), scheduler.get_last_lr()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [DataLoader, fastpipe.DataLoader])
def test_the_generators_of_a_loader_and_of_its_datasets_transform_come_back(kind):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return self.transforms[0].random()

    noisy, generator = Noisy(torch.ones(8)), torch.Generator().manual_seed(0)
    noisy.transforms = [np.random.default_rng(0)]
    loader = kind(torch.utils.data.Subset(noisy, range(8)), 2, True, generator=generator)
    before = generator.get_state()
    diagnose(loader, len)
    assert torch.equal(generator.get_state(), before)
    assert noisy[0] == np.random.default_rng(0).random()


def test_a_short_one_cycle_schedule_does_not_run_out():
    training = Training()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(training.optimizer, 0.1, total_steps=4)
    before = copy.deepcopy(scheduler.state_dict())
    training.diagnose(batches(), lambda batch: (training(batch), scheduler.step()))
    assert scheduler.state_dict() == before


def test_an_optimizer_inside_another_comes_back():
    training = Training()
    outer = torch.optim.SGD(training.model.parameters())
    outer.base_optimizer = training.optimizer
    training.diagnose(batches(), optimizer=outer)
    assert not training.optimizer.state


def test_tensors_are_restored_in_place_and_no_hook_remains():
    training = Training()
    training(batches()[0])
    weight = training.model[0].weight
    before = weight.data_ptr(), weight.grad, training.optimizer.state[weight]["exp_avg"]
    training.diagnose(batches())
    assert weight.data_ptr() == before[0]
    assert weight.grad is before[1]
    assert training.optimizer.state[weight]["exp_avg"] is before[2]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in training.model.modules())


@pytest.mark.parametrize("missing", ["model", "optimizer"])
def test_the_report_says_when_real_steps_remain(missing):
    report = Training().diagnose(batches(), **{missing: None})
    (note,) = (note for note in report.notes if "Real steps were taken" in note)
    assert note.endswith(f"pass {missing}=.")


def test_a_lazy_model_is_refused_untouched():
    model = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="no weights yet"):
        diagnose(batches(), lambda batch: model(batch[0]), model=model)
    assert model.has_uninitialized_params()


def preloaded():
    return fastpipe.PreloadedLoader(torch.arange(40), 4, shuffle=True, seed=0, device="cpu")


def from_zarr():
    import zarr

    return fastpipe.ChunkLoader(zarr.array(np.arange(40), chunks=(8,)), 4, shuffle=True, seed=0)


@pytest.mark.parametrize(
    "make", [preloaded, from_zarr, lambda: fastpipe.GPUPrefetcher(preloaded())]
)
def test_our_loaders_keep_their_position(make):
    def two_epochs_from_a_checkpoint(interlude):
        first, loader = make(), make()
        next(iter(first))
        loader.load_state_dict(first.state_dict())
        interlude(loader)
        return loader.state_dict(), [batch.tolist() for _ in range(2) for batch in loader]

    expected = two_epochs_from_a_checkpoint(lambda loader: None)
    assert two_epochs_from_a_checkpoint(lambda loader: diagnose(loader, torch.sum)) == expected


@pytest.mark.parametrize(
    "make", [preloaded, lambda: DataLoader(range(40), 4, num_workers=1, persistent_workers=True)]
)
def test_a_pass_under_way_goes_on(make):
    expected = [batch.tolist() for batch in make()]
    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 3:
            diagnose(loader, torch.sum)
    assert seen == expected
