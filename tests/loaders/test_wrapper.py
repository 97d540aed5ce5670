"""Epochs, marks and checkpoints around loaders that are not ours."""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from fastpipe import GPUPrefetcher
from fastpipe.loaders.wrappers.wrapper import Wrapper
from tests.device.support import eventually


def prefetched(loader):
    return GPUPrefetcher(loader, "cpu", depth=3)


def distributed():
    sampler = DistributedSampler(range(12), num_replicas=1, rank=0)
    return DataLoader(range(12), batch_size=2, sampler=sampler)


def lists(batches):
    return [batch.tolist() for batch in batches]


def first_mark(stage):
    current = stage.open_pass()
    mark, _ = next(current)
    current.close()
    return mark


class Stateful:
    """Like torchdata's loader, it notices an epoch's end only when asked for one batch more."""

    def __init__(self):
        self.state, self.resumed = {"epoch": -1, "at": 0}, False

    def __len__(self):
        return 5

    def __iter__(self):
        if not self.resumed or self.state["epoch"] < 0:
            self.state.update(epoch=self.state["epoch"] + 1, at=0)
        self.resumed = False
        while self.state["at"] < 5:
            self.state["at"] += 1
            yield 10 * self.state["epoch"] + self.state["at"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.resumed = dict(state), True


def test_each_pass_is_the_next_epoch_and_set_epoch_chooses():
    loader = Wrapper([1, 2])
    assert [first_mark(loader).epoch for _ in range(3)] == [0, 1, 2]
    loader.set_epoch(7)
    assert first_mark(loader)[:3] == (7, 0, 0)
    loader.sampler.set_epoch(4)
    assert first_mark(loader).epoch == 4


def test_set_epoch_reaches_the_sampler_wherever_it_is():
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    loader = prefetched(DataLoader(range(4), batch_sampler=BatchSampler(sampler, 2, False)))
    loader.set_epoch(5)
    assert sampler.epoch == 5
    loader.batch_sampler.sampler.set_epoch(6)
    assert sampler.epoch == 6 and len(loader.batch_sampler) == loader.batch_sampler.batch_size == 2


def test_follows_the_users_own_sampler():
    plain = distributed()
    loader = prefetched(plain)
    for epoch in (0, 4, 4, 1):
        plain.sampler.set_epoch(epoch)
        assert first_mark(loader).epoch == epoch == plain.sampler.epoch


def test_hears_lightning_name_the_epoch_whatever_the_sampler():
    utilities = pytest.importorskip("lightning.fabric.utilities.data")
    for plain in (DataLoader(range(4), shuffle=True), distributed(), [1, 2]):
        loader = prefetched(prefetched(plain))
        utilities._set_sampler_epoch(loader, 9)
        assert first_mark(loader).epoch == 9


def test_marks_carry_the_rank(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 3)
    assert first_mark(Wrapper([1])).rank == 3


def test_a_saved_state_of_version_1_resumes():
    state = json.loads((Path(__file__).parent / "fixtures/wrapper_state_v1.json").read_text())
    whole = distributed()
    whole.sampler.set_epoch(3)
    loader = prefetched(distributed())
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    loader.sampler.set_epoch(3)
    loader.set_epoch(3)
    with loader.keeping_position():
        assert first_mark(loader)[:3] == (3, 0, 2)
    assert lists(loader) == lists(whole)[2:]
    assert len(list(loader)) == 6


@pytest.mark.parametrize("delivered", range(6))
@pytest.mark.parametrize("make", [Stateful, lambda: [1, 2, 3, 4, 5]])
def test_state_counts_delivered_batches_only(make, delivered):
    unbroken = make()
    expected = [*unbroken, *unbroken]
    loader = prefetched(make())
    batches = iter(loader)
    assert list(islice(batches, delivered)) == expected[:delivered]
    resumed = prefetched(make())
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert list(resumed) == expected[delivered : 10 if delivered == 5 else 5]


def test_the_state_of_a_loader_that_has_run_ahead_is_not_used():
    source = Stateful()
    loader = prefetched(source)
    batches = iter(loader)
    next(batches)
    assert eventually(lambda: source.state["at"] == 4)
    assert loader.state_dict()["loader"]["at"] == 1


def test_a_state_saved_before_wrapping_still_loads():
    loader = prefetched(Stateful())
    loader.load_state_dict({"epoch": 2, "at": 3})
    assert list(loader) == [24, 25]


def test_a_loader_without_a_length_knows_its_end_once_it_is_reached():
    loader = prefetched(n for n in range(3))
    with pytest.raises(TypeError):
        len(loader)
    assert list(loader) == [0, 1, 2]
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0)


def test_naming_the_epoch_after_its_first_batch_keeps_the_count():
    loader = prefetched([1, 2, 3])
    batches = iter(loader)
    next(batches)
    loader.set_epoch(0)
    next(batches)
    assert loader.state_dict()["batch"] == 2


def test_keeping_position_restores_a_stateful_loader():
    loader = prefetched(Stateful())
    with loader.keeping_position():
        list(loader), list(loader)
    assert list(loader) == [1, 2, 3, 4, 5]


class Drawing:
    """A sampler of a user's own, on numpy's and Python's generators."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        order = np.random.permutation(self.generator.permutation(24)).tolist()
        return iter(random.sample(order, 24))


SHUFFLES = {
    "global": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weights": lambda: {"sampler": WeightedRandomSampler(torch.ones(24), 24)},
    "own sampler": lambda: {"sampler": Drawing()},
}


def take(batches, count=None):
    return [batch.tolist() for batch in islice(batches, count)]


@pytest.mark.parametrize("kind", SHUFFLES)
def test_a_shuffling_dataloader_resumes_to_the_rest_of_its_epoch(kind):
    killed, *others = (prefetched(DataLoader(range(24), 4, **SHUFFLES[kind]())) for _ in range(3))
    list(killed)
    batches = iter(killed)
    next(batches)
    state, rest = killed.state_dict(), take(batches)
    for at, resumed in zip((0, 2), others, strict=True):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        before = torch.get_rng_state()
        assert take(resumed, 2) == rest[at : at + 2]
        assert torch.equal(torch.get_rng_state(), before)
        state = resumed.state_dict()


def test_wrapping_leaves_the_order_as_it_was():
    loader = DataLoader(range(24), 4, shuffle=True)
    bare = take(loader)
    torch.manual_seed(0)
    assert take(prefetched(loader)) == bare


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_shuffle_resumes_whether_or_not_persistent_workers_ran():
    def build(**workers):
        return prefetched(DataLoader(range(12), 4, shuffle=True, **workers))

    killed, resumed = (build(num_workers=1, persistent_workers=True) for _ in range(2))
    saved = []
    for _ in range(2):
        batches = iter(killed)
        next(batches)
        saved.append((killed.state_dict(), take(batches)))
    for state, rest in reversed(saved):
        resumed.load_state_dict(state)
        assert take(resumed) == rest
    with pytest.raises(ValueError, match="other persistent_workers"):
        build().load_state_dict(saved[1][0])


def test_a_stored_shuffle_resumes_and_one_without_its_draws_is_refused():
    saved = json.loads((Path(__file__).parent / "fixtures/wrapper_shuffle_v1.json").read_text())
    loader = prefetched(DataLoader(range(6), shuffle=True))
    loader.load_state_dict(saved["state"])
    assert take(loader) == saved["rest"]
    del saved["state"]["draws"]
    with pytest.raises(ValueError, match=r"earlier release.*strict=False"):
        loader.load_state_dict(saved["state"])
    loader.load_state_dict(saved["state"], strict=False)
    assert len(list(loader)) == 5


def test_another_ranks_draws_are_not_taken():
    first, second = (prefetched(DataLoader(range(24), 4, shuffle=True)) for _ in range(2))
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    second.load_state_dict({**state, "draws": {**state["draws"], "rank": 1}})
    assert take(batches) != take(second)


def test_a_loader_that_sets_its_sampler_back_is_refused():
    class Forgetful(DataLoader):
        def __iter__(self):
            self.sampler.set_epoch(0)
            return super().__iter__()

    loader = prefetched(Forgetful(range(6), sampler=DistributedSampler(range(6), 1, 0)))
    state = {**loader.state_dict(), "epoch": 2, "batch": 1, "sampler_epoch": 2}
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="back to epoch 0"):
        list(loader)
    loader.load_state_dict(state, strict=False)
    assert len(list(loader)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "Upgrade"), ({"format": "x"}, "same chain"), ({"batch": -1}, "batch")],
)
def test_a_bad_state_is_refused(change, message):
    loader = prefetched([1, 2])
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})
    assert list(loader) == [1, 2]
