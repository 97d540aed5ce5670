"""What every loader promises, tested on each loader and through each wrapper."""

import copy
import gc
import json
import pickle
import threading
from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

from tests.loaders.stages import assert_same, numbers

pytestmark = pytest.mark.filterwarnings("ignore:This sampler jumps")


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def our_threads():
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("fastpipe")]
    return [thread for thread in ours if thread.name != "fastpipe-network"]  # one to a process


@pytest.mark.parametrize(("drop_last", "batches", "samples"), [(False, 19, 150), (True, 18, 144)])
def test_an_epoch_holds_each_sample_once(make, drop_last, batches, samples):
    loader = make(drop_last=drop_last)
    assert (len(loader), len(loader.dataset), loader.batch_size) == (batches, 150, 8)
    epoch = list(loader)
    assert len(epoch) == batches
    assert len(numbers(epoch)) == len(set(numbers(epoch))) == samples
    assert numbers(make(shuffle=False)) == list(range(150))


def test_each_pass_is_the_next_epoch_also_after_a_break(make):
    loader, other = make(), make()
    epochs = [list(loader) for _ in range(3)]
    assert len({tuple(numbers(epoch)) for epoch in epochs}) == 3
    iter(other)  # never read, so not a pass
    next(iter(other))
    assert_same(list(other), epochs[1])
    batches = iter(other)
    other.sampler.set_epoch(0)  # after iter(), as Lightning does
    assert_same(list(batches), epochs[0])
    other.set_epoch(2)
    assert_same(list(other), epochs[2])
    assert numbers(make(seed=1)) not in [numbers(epoch) for epoch in epochs]


def test_a_drawn_seed_follows_torch_and_a_state_brings_its_own(make):
    def seeded(torch_seed):
        torch.manual_seed(torch_seed)
        return make(30, seed=None)

    whole = list(seeded(1))
    assert numbers(make(30, seed=None)) != numbers(whole) != numbers(seeded(2))
    killed, resumed = seeded(1), seeded(2)
    before = list(islice(killed, 1))
    resumed.load_state_dict(saved(killed))
    assert_same(before + list(resumed), whole)


def test_ranks_without_a_group_use_seed_zero(make):
    ranks = {"rank": 1, "world_size": 2}
    assert_same(list(make(30, seed=None, **ranks)), list(make(30, seed=0, **ranks)))


def test_a_batch_belongs_to_the_user(make):
    loader, expected = make(), list(make())
    for batch in loader:
        for value in batch.values():
            value.fill_(7)
    loader.set_epoch(0)
    assert_same(list(loader), expected)


def test_passes_may_overlap(make):
    loader, other = make(), make()
    pairs = list(zip(loader, loader, strict=True))
    assert_same([first for first, _ in pairs], list(other))
    assert_same([second for _, second in pairs], list(other))


@pytest.mark.parametrize(
    ("rows", "chunk", "ranks", "batch_size"),
    [(10, 4, 2, 4), (10, 10, 4, 2), (10, 4, 3, 1), (3, 4, 5, 2), (150, 4, 4, 37), (150, 4, 7, 8)],
)
def test_ranks_share_an_epoch_equally(make, rows, chunk, ranks, batch_size):
    loaders = [make(rows, chunk, batch_size, rank=r, world_size=ranks) for r in range(ranks)]
    epochs = [list(loader) for loader in loaders]
    (sizes,) = {tuple(len(batch["number"]) for batch in epoch) for epoch in epochs}
    assert len(sizes) == len(loaders[0])
    assert set(sizes[:-1]) <= {batch_size} and 0 < sizes[-1] <= batch_size
    seen = [number for epoch in epochs for number in numbers(epoch)]
    assert set(seen) == set(range(rows))
    assert len(seen) - rows < ranks


def test_a_resumed_run_equals_an_unbroken_one(make):
    unbroken = make()
    expected = [list(unbroken) for _ in range(3)]
    for stop in (0, 1, 7, 18, 19):
        killed, resumed = make(), make()
        list(killed)
        list(islice(killed, stop))
        assert len(json.dumps(saved(killed))) < 2000
        resumed.load_state_dict(saved(killed))
        assert saved(resumed) == saved(killed)
        if stop < 19:
            resumed.set_epoch(1)
            assert_same(list(resumed), expected[1][stop:])
        assert_same(list(resumed), expected[2])


def test_one_ranks_state_serves_another(make):
    first, second = (make(rank=rank, world_size=2) for rank in range(2))
    list(islice(first, 3))
    second.load_state_dict(saved(first))
    assert_same(list(second), list(make(rank=1, world_size=2))[3:])


@pytest.mark.parametrize("legs", [[(2, 3), (3, 2), (1, 4)], [(5, 1), (2, 2), (2, 1), (7, 1)]])
def test_resuming_on_other_world_sizes_loses_nothing(make, legs):
    seen, state = [], None
    for ranks, batches in [*legs, (4, None)]:
        loaders = [make(batch_size=5, rank=rank, world_size=ranks) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        parts = [numbers(islice(loader, batches)) for loader in loaders]
        assert len({len(part) for part in parts}) == 1
        seen += [number for part in parts for number in part]
        state = saved(loaders[-1])
    assert set(seen) == set(range(150))
    assert len(seen) - 150 < 4


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 5}, "seed"), ({"rows": 149}, "samples"), ({"batch_size": 4}, "batch_size")],
)
def test_another_loaders_state_is_refused_by_name(make, change, named):
    with pytest.raises(ValueError, match=f"{named}(: saved| was)"):
        make(**change).load_state_dict(saved(make()))


def test_the_batch_size_may_change_on_request(make):
    before, after = make(), make(batch_size=13)
    seen = numbers(islice(before, 5))
    after.load_state_dict(saved(before), strict=False)
    assert sorted(seen + numbers(after)) == list(range(150))


def test_an_error_arrives_at_its_batch_and_the_next_pass_works(make):
    failure, calls = KeyError("planted"), iter(range(1000))

    def transform(batch):
        if next(calls) == 5:
            raise failure
        return batch

    loader, delivered = make(transform=transform), []
    with pytest.raises(KeyError) as caught:
        delivered.extend(loader)
    assert caught.value is failure
    assert len(delivered) == 5
    assert len(numbers(loader)) == 150


@pytest.mark.parametrize("ending", ["close", "drop", "with"])
def test_threads_stop(make, ending):
    gc.collect()
    loader, before = make(), set(our_threads())
    batches = iter(loader)
    next(batches)
    if ending == "drop":
        del batches
    elif ending == "close":
        loader.close()
    else:
        with loader:
            next(batches)
    for thread in set(our_threads()) - before:
        thread.join(5)
    assert set(our_threads()) <= before


def test_a_used_loader_can_be_copied_and_pickled(make):
    loader = make()
    next(iter(loader))
    copies = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    expected = list(loader)
    for other in copies:
        assert_same(list(other), expected)


def test_a_line_copied_from_dataloader_works(make):
    def copied(seed):
        generator = torch.Generator().manual_seed(seed)
        workers = {"num_workers": 0, "persistent_workers": True, "prefetch_factor": 4}
        return make(seed=None, generator=generator, **workers)

    assert numbers(copied(3)) == numbers(copied(3)) != numbers(copied(4))
    if type(make()).__name__ != "DataLoader":
        with pytest.raises(TypeError, match="transform="):
            make(collate_fn=list)
    with pytest.raises(TypeError, match="Did you mean 'num_workers'"):
        make(num_worker=2)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_is_understood(make, drop_last):
    samplers = [DistributedSampler(range(150), 4, r, seed=9, drop_last=drop_last) for r in range(4)]
    loaders = [make(shuffle=False, sampler=sampler) for sampler in samplers]
    next(iter(loaders[0]))  # one rank peeks, and must not fall out of step
    epochs = []
    for epoch in (0, 1, 0):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        epochs.append([number for loader in loaders for number in numbers(loader)])
        assert len(epochs[-1]) == 4 * len(samplers[0])
        assert len(set(epochs[-1])) == (148 if drop_last else 150)
    assert epochs[0] == epochs[2] != epochs[1]


def test_any_other_sampler_is_followed_and_resumed(make):
    order = [5, 149, 5, 0, 77, 3, 3, 120, 64, -1]
    expected = [number % 150 for number in order]
    loader, resumed = (make(batch_size=3, shuffle=False, sampler=order) for _ in range(2))
    assert (len(loader), numbers(loader)) == (4, expected)
    list(islice(loader, 2))
    resumed.load_state_dict(saved(loader))
    assert numbers(resumed) == expected[6:]
    ragged = [[9], [1, 140, 2], [60, 60]]
    loader = make(batch_size=1, shuffle=False, batch_sampler=ragged)
    assert [batch["number"].tolist() for batch in loader] == ragged


def test_a_samplers_bad_index_is_raised_at_its_batch(make):
    sampler, delivered = BatchSampler([0, 1, 2, 3, 150], 2, False), []
    with pytest.raises(IndexError, match="no sample 150"):
        delivered.extend(make(batch_size=1, shuffle=False, batch_sampler=sampler))
    assert numbers(delivered) == [0, 1, 2, 3]


def test_a_random_sampler_resumes(make):
    first, second = (make(shuffle=False, sampler=RandomSampler(range(150))) for _ in range(2))
    batches = iter(first)
    list(islice(batches, 3))
    second.load_state_dict(saved(first))
    assert_same(list(second), list(batches))


def test_resuming_a_sampler_that_does_not_repeat_is_refused(make):
    first, second = (make(shuffle=False, sampler=range(n, n + 40)) for n in range(2))
    list(islice(first, 3))
    second.load_state_dict(saved(first))
    with pytest.raises(ValueError, match=r"did not repeat.*strict=False"):
        list(second)
    second.load_state_dict(saved(first), strict=False)
    assert numbers(second) == list(range(25, 41))


def test_an_unshuffled_distributed_sampler_keeps_its_interleaving(make):
    sampler = DistributedSampler(range(150), 4, 3, shuffle=False)
    loader = make(shuffle=False, sampler=sampler)
    assert numbers(loader) == list(sampler)
    other = make(shuffle=False, sampler=DistributedSampler(range(150), 2, 0, shuffle=False))
    with pytest.raises(ValueError, match="sampler: saved '5 batches', now '10 batches'"):
        other.load_state_dict(saved(loader))


@pytest.mark.parametrize("epoch", [None, 7])
def test_a_sampler_resumes_in_the_epoch_that_it_really_had(make, epoch):
    class Own(DistributedSampler):
        pass

    sampler = Own(range(150), 1, 0)
    first, second = (
        make(shuffle=False, sampler=sampler),
        make(shuffle=False, sampler=Own(range(150), 1, 0)),
    )
    list(first)
    if epoch is not None:
        sampler.set_epoch(epoch)
    seen = numbers(islice(first, 5))
    second.load_state_dict(saved(first))
    assert seen + numbers(second) == list(sampler)


def test_the_users_sampler_can_be_reached_and_changed(make):
    loader = make(shuffle=False, sampler=WeightedRandomSampler(torch.ones(150), 20))
    loader.sampler.weights = torch.eye(150)[9]
    assert numbers(loader) == [9] * loader.sampler.num_samples


@pytest.mark.parametrize("skipped", [0, 7, 19])
def test_skip_resumes_without_a_state(make, skipped):
    unbroken, resumed = make(), make()
    expected = [list(unbroken) for _ in range(3)]
    resumed.skip(skipped).set_epoch(1)  # in the Hugging Face Trainer's order
    assert_same([*resumed, *resumed], expected[1][skipped:] + expected[2])


def test_a_state_holds_what_was_skipped(make):
    first, second = make(), make()
    second.load_state_dict(saved(first.skip(5)))
    assert_same(list(second), list(make())[5:])


def test_skipping_an_order_that_cannot_be_repeated_is_refused(make):
    with pytest.raises(ValueError, match="load_state_dict"):
        make(shuffle=False, sampler=RandomSampler(range(150))).skip(1)
