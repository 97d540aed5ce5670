"""The rules of epochs, which hold alike for our loaders, wrapped ones and `cycle`."""

import copy
import json
import os
import pickle
import signal
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import fastpipe
from fastpipe import (
    ChunkDataset,
    ChunkLoader,
    GPUPrefetcher,
    PreloadedLoader,
    cycle,
)
from fastpipe.loaders.wrappers.wrapper import Wrapper, layers_of

DATA = torch.utils.data.Subset(torch.arange(24), range(24))


class Private:
    """A sampler that shows no `epoch`."""

    def __init__(self):
        self._epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(np.random.default_rng(self._epoch).permutation(24).tolist())


class Shown(Private):
    epoch = property(lambda self: self._epoch)


def ours(**arguments):
    return PreloadedLoader(DATA, 6, device="cpu", **arguments)


def wrapped(**arguments):
    return GPUPrefetcher(DataLoader(DATA, 6, **arguments), "cpu")


def bare(**arguments):
    return DataLoader(DATA, 6, **arguments)


def distributed():
    return DistributedSampler(DATA, 1, 0)


def take(batches, count=None):
    return [batch.tolist() for batch in islice(batches, count)]


def epochs_of(build, make_sampler, epochs):
    sampler, batches = make_sampler(), []
    loader = build(sampler=sampler)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        batches += take(loader)
    return batches


stages = pytest.mark.parametrize("build", [ours, wrapped])
samplers = pytest.mark.parametrize("make_sampler", [distributed, Shown, Private])


@stages
@samplers
@pytest.mark.parametrize("how", ["sampler", "loaders", "nobody", "cycle"])
def test_loaders_on_one_sampler_stay_paired(build, make_sampler, how):
    sampler = make_sampler()
    left, right = build(sampler=sampler), build(sampler=sampler)
    endless = zip(cycle(left), cycle(right), strict=True)
    for epoch in range(3):
        for told in {"sampler": [sampler], "loaders": [left, right]}.get(how, []):
            told.set_epoch(epoch)
        pairs = islice(endless, 4) if how == "cycle" else zip(left, right, strict=True)
        assert [torch.equal(*pair) for pair in pairs] == [True] * 4
        assert left.state_dict()["epoch"] == right.state_dict()["epoch"] == epoch + 1


@stages
@pytest.mark.parametrize("make_sampler", [distributed, Shown])
def test_the_sampler_names_the_epoch_even_the_same_one_again(build, make_sampler):
    sampler = make_sampler()
    loader = build(sampler=sampler)
    for epoch in (0, 0, 5, 5, 6, 2):
        sampler.set_epoch(epoch)
        next(iter(loader))
        assert loader.state_dict()["epoch"] == epoch


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_sampler_is_left_as_it_was(duplicate):
    sampler = distributed()
    take(ours(sampler=sampler))
    assert vars(sampler) == vars(distributed())
    other = duplicate(sampler)
    other.set_epoch(3)
    assert (sampler.epoch, other.epoch) == (0, 3)
    assert b"fastpipe" not in pickle.dumps(sampler)


@stages
def test_a_pickled_loader_still_hears_its_sampler(build):
    sampler = distributed()
    loader = build(sampler=sampler)
    take(loader)
    sampler, loader = pickle.loads(pickle.dumps((sampler, loader)))
    assert loader.state_dict()["epoch"] == 1
    sampler.set_epoch(4)
    assert loader.state_dict()["epoch"] == 4


@stages
@samplers
@pytest.mark.parametrize("looked_at", [0, 1, 3, None])
def test_only_the_samplers_epoch_chooses_its_order(build, make_sampler, looked_at):
    """As in torch, so a rank that has looked at some batches stays in step with the others."""
    sampler = make_sampler()
    loader = build(sampler=sampler)
    take(loader, looked_at), take(loader, looked_at)
    for epoch in (0, 0, 1, 1, 5, 2):
        sampler.set_epoch(epoch)
        assert take(loader) == epochs_of(build, make_sampler, [epoch])


@stages
@pytest.mark.parametrize(("count", "epochs"), [(None, [0, 1, 2, 3]), (2, [0, 0, 1, 2])])
def test_a_sampler_that_is_never_set_does_not_freeze_the_augmentation(build, count, epochs):
    loader, seen = build(sampler=distributed()), []
    for _ in epochs:
        seen.append(loader.cursor.upcoming.epoch)
        assert take(loader, count) == epochs_of(build, distributed, [0])[:count]
    assert seen == epochs


@stages
@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize("names_the_epoch", [False, True])
def test_a_state_keeps_the_order_of_a_sampler_that_stood_still(build, stop, names_the_epoch):
    killed, resumed = build(sampler=distributed()), build(sampler=distributed())
    killed.set_epoch(3)
    take(killed), take(killed, stop)
    resumed.load_state_dict(killed.state_dict())
    if names_the_epoch and stop < 4:
        resumed.set_epoch(killed.state_dict()["epoch"])
    assert take(resumed) == epochs_of(build, distributed, [3])[stop % 4 :]


@pytest.mark.parametrize("stop", [2, 4])
def test_a_state_without_a_samplers_epoch_keeps_its_order(stop):
    killed, resumed = ours(shuffle=True, seed=0), ours(sampler=distributed())
    killed.set_epoch(2)
    take(killed, stop)
    resumed.load_state_dict(killed.state_dict())
    assert take(resumed) == epochs_of(ours, distributed, [2, 3])[stop : 4 if stop < 4 else 8]


@pytest.mark.parametrize("build", [ours, wrapped, bare])
@samplers
def test_cycle_is_a_loop_over_epochs(build, make_sampler):
    expected = epochs_of(build, make_sampler, range(3))
    assert take(cycle(build(sampler=make_sampler())), 12) == expected
    assert expected[:4] != expected[4:8]


@stages
@samplers
@pytest.mark.parametrize("stop", [4, 6, 8])
def test_cycle_resumes(build, make_sampler, stop):
    killed, resumed = build(sampler=make_sampler()), build(sampler=make_sampler())
    before = take(cycle(killed), stop)
    resumed.load_state_dict(killed.state_dict())
    assert before + take(cycle(resumed), 16 - stop) == epochs_of(build, make_sampler, range(4))


@pytest.mark.parametrize("wrap", [lambda it: it, Wrapper])
def test_cycle_tells_a_stream_its_epoch(wrap):
    class Stream(Private, IterableDataset):
        pass

    for loader in (Stream(), DataLoader(Stream(), batch_size=None)):
        seen = list(islice(cycle(wrap(loader)), 48))
        assert seen[24:] == np.random.default_rng(1).permutation(24).tolist() != seen[:24]


@stages
@samplers
def test_a_loop_that_counts_from_one_resumes(build, make_sampler):
    def run(state, stop):
        sampler = make_sampler()
        loader = build(sampler=sampler)
        if state:
            loader.load_state_dict(state)
        sampler.set_epoch(1)
        return take(loader, stop), loader.state_dict()

    before, state = run(None, 3)
    assert before + run(state, None)[0] == epochs_of(build, make_sampler, [1])


def test_a_released_state_that_missed_the_samplers_epoch_keeps_its_position():
    state = json.loads((Path(__file__).parent / "fixtures/wrapper_state_v1.json").read_text())
    sampler = Private()
    loader = wrapped(sampler=sampler)
    loader.load_state_dict({**state, "sampler_epoch": None})
    sampler.set_epoch(4)
    assert take(loader) == epochs_of(bare, Private, [4])[2:]


@stages
def test_a_sampler_that_moves_itself_on_resumes(build):
    class Restless(Shown):
        def __iter__(self):
            yield from super().__iter__()
            self.set_epoch(self.epoch + 1)

    killed, resumed = build(sampler=Restless()), build(sampler=Restless())
    before = take(killed) + take(killed, 3)
    resumed.load_state_dict(killed.state_dict())
    assert before + take(resumed) + take(resumed) == epochs_of(bare, Shown, range(3))


@stages
@pytest.mark.parametrize(("saved_at", "loaded_at"), [(0, 2), (1, 3), (1, 6), (4, 4), (4, 7)])
def test_a_state_loaded_under_a_live_iterator_takes_effect(build, saved_at, loaded_at):
    loader = Wrapper(build(sampler=distributed()))
    endless = cycle(loader)
    take(endless, saved_at)
    state = loader.state_dict()
    take(endless, loaded_at - saved_at)
    loader.loader.load_state_dict(state)
    assert take(endless, 12 - saved_at) == epochs_of(build, distributed, range(3))[saved_at:]


@stages
def test_saving_and_loading_at_every_step_changes_nothing(build):
    loader, seen = build(), []
    for batch in islice(loader, 9):
        seen += batch.tolist()
        loader.load_state_dict(loader.state_dict())
    assert seen == list(range(24))


@stages
def test_closing_a_loader_under_its_wrapper_is_not_the_end_of_the_epoch(build):
    loader = Wrapper(build())
    batches = iter(loader)
    next(batches)
    loader.loader.close()
    assert list(batches) == [] and loader.state_dict()["epoch"] == 0


def test_another_epoch_after_loading_a_stateful_loader_starts_afresh():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def build(sampler):
        return Wrapper(stateful.StatefulDataLoader(DATA, 6, sampler=sampler))

    killed = build(distributed())
    take(killed, 3)
    for epoch, skipped in ((0, 3), (1, 0)):
        resumed = build(distributed())
        resumed.load_state_dict(killed.state_dict())
        resumed.set_epoch(epoch)
        assert take(resumed) == epochs_of(bare, distributed, [epoch])[skipped:]


@stages
def test_threads_that_share_an_iterator_repeat_nothing(build):
    def drain(batches, gate, seen):
        gate.wait()
        seen.extend(number for batch in batches for number in batch.tolist())

    interval, loader = sys.getswitchinterval(), build()
    sys.setswitchinterval(1e-6)
    try:
        for epoch in range(20):
            shared = iter(loader), threading.Barrier(4), []
            threads = [threading.Thread(target=drain, args=shared) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            assert sorted(shared[-1]) == list(range(24))
            assert loader.state_dict()["epoch"] == epoch + 1
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_needs_an_iterator_of_its_own(make):
    loader = make()
    batches = iter(loader)
    next(batches)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            with pytest.raises(RuntimeError, match=r"iter\(loader\) again"):
                next(batches)
            os._exit(len(list(loader)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 19
    assert len(list(batches)) == 18


def test_ranks_take_the_seed_that_rank_zero_drew(monkeypatch, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 2)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    shares = []
    for rank in range(2):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        if rank == 0:
            PreloadedLoader(DATA, 2, True)  # the others never ask for this one's seed
        shares.append([take(ours(shuffle=True)) for _ in range(2)])
    assert shares[0][0] != shares[0][1]
    for first, second in zip(*shares, strict=True):
        assert sorted(np.ravel(first + second)) == list(range(24))
    assert len(take(ours(shuffle=True, world_size=1))) == 4


def test_an_unshuffled_loader_reads_no_sample_out_of_turn():
    class Lines:
        lines = iter(range(100))

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return next(self.lines)

    assert take(fastpipe.DataLoader(Lines(), 4), 1) == [[0, 1, 2, 3]]


def test_a_loader_over_no_samples_is_empty(stores):
    _, nothing = ChunkDataset(stores(150, 4)).split(0.0)
    loader = ChunkLoader(nothing, 4, shuffle=True, drop_last=True)
    loader.load_state_dict(loader.state_dict())
    assert (len(loader), list(loader), list(loader.sampler)) == (0, [], [])


def test_a_seed_of_zero_beats_the_generator_but_not_an_older_state():
    generator = torch.Generator().manual_seed(5)
    loader = ours(shuffle=True, seed=0, generator=generator)
    assert take(loader) == take(ours(shuffle=True, seed=0))
    loader.load_state_dict(ours(shuffle=True, seed=5).state_dict())
    assert take(loader) == take(ours(shuffle=True, seed=5))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [5, 7, 25])
def test_uneven_ranks_count_each_sample_once(shuffle, ranks):
    seen = []
    for rank in range(ranks):
        loader = PreloadedLoader(
            DATA, 2, shuffle, device="cpu", rank=rank, world_size=ranks, even=False
        )
        listed, batches = list(loader.sampler), take(loader)
        assert [number for batch in batches for number in batch] == listed
        assert (len(loader), len(loader.sampler)) == (len(batches), len(listed))
        assert loader.state_dict()["epoch"] == 1
        seen += listed
    assert sorted(seen) == list(range(24))


def test_uneven_ranks_need_the_loaders_own_sharding():
    with pytest.raises(ValueError, match="even=False would do nothing"):
        ours(sampler=DistributedSampler(DATA, 5, 0, shuffle=False), even=False)


def test_the_layers_of_a_loader():
    inner = wrapped()
    outer = Wrapper(inner)
    assert layers_of(outer) == [outer, inner, inner.loader]
    assert layers_of(inner.inner)[-1] is inner.loader
