"""Ranks that disagree, or overlap. No rank waits for another, so they can take turns here."""

import json
from contextlib import contextmanager
from functools import partial
from itertools import islice, zip_longest

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from fastpipe import ChunkLoader, FastpipeWarning, GPUPrefetcher, Mix, PreloadedLoader
from fastpipe.loaders import frameworks, ranks, seeds
from tests.loaders.stages import numbers

pytestmark = pytest.mark.filterwarnings("error:.*[Rr]ank:fastpipe.FastpipeWarning")
DATA = {"number": torch.arange(101)}


@pytest.fixture
def group(monkeypatch, tmp_path):
    """`with group(rank):` is that rank of two, with a generator of its own."""
    store, current = dist.FileStore(str(tmp_path / "group"), 2), [0]
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: current[0])
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)

    @contextmanager
    def on(rank):
        current[0] = rank
        torch.default_generator.manual_seed(100 + rank)
        yield

    return on


def on_both(group, run):
    results = []
    for rank in range(2):
        with group(rank):
            results.append(run(rank))
    return results


def loader(batch_size=4, shuffle=False, **arguments):
    return PreloadedLoader(DATA, batch_size, shuffle, device="cpu", **arguments)


def peeked(loader, rank):
    if rank == 0:
        next(iter(loader))
    return loader


def loaded(loader, rank):
    return loader.skip(3) if rank == 0 else loader


def after_an_extra_loader(rank):
    if rank == 0:
        loader(shuffle=True)
    return loader(shuffle=True)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda rank: loader(shuffle=True, seed=rank), "seed is 1 on rank 1, and 0 on rank 0"),
        (after_an_extra_loader, "seed is"),
        (lambda rank: peeked(loader(shuffle=True), rank), "epoch is 0 .*set_epoch"),
        (lambda rank: loaded(loader(shuffle=True), rank), "position is .*Load the state"),
        (lambda rank: loader(rank=0, world_size=2), "same samples.*rank="),
        (lambda rank: loader(sampler=range(101)), "same samples.*world_size=2"),
        (lambda rank: loader(sampler=RandomSampler(range(101))), "same samples.*world_size=2"),
        (lambda rank: loader(sampler=range(rank, 50 + rank), world_size=2), "Seed the sampler"),
        (lambda rank: Mix([loader()], weights=[1], seed=rank), "Mix.*seed is"),
        (lambda rank: Mix([loader(), loader(5, True, seed=rank)]), "batches of 5.*seed is"),
    ],
)
def test_ranks_that_would_overlap_are_refused_with_the_fix(group, make, said):
    with pytest.raises(ValueError, match=said):
        on_both(group, lambda rank: list(GPUPrefetcher(make(rank), "cpu")))


@pytest.mark.filterwarnings("ignore:.*too few to mix well")
@pytest.mark.filterwarnings("ignore:.*decod")
def test_memory_must_agree_only_where_it_decides_the_order(group, stores):
    def run(rank, shuffle):
        return numbers(ChunkLoader(stores(150, 4), 5, shuffle, memory=[6000, "1MiB"][rank]))

    first, second = on_both(group, lambda rank: run(rank, True))
    assert sorted(first + second) == list(range(150))
    with pytest.raises(ValueError, match="same memory"):
        on_both(group, lambda rank: run(rank, "chunks"))


def with_set_epoch(rank):
    shuffled = peeked(loader(shuffle=True), rank)
    shuffled.set_epoch(0)
    return shuffled


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: loader(shuffle=True),
        lambda rank: peeked(loader(), rank),
        with_set_epoch,
        lambda rank: loader(sampler=range(rank, 101, 2)),
        lambda rank: loader(sampler=DistributedSampler(range(101), shuffle=False)),
        lambda rank: loader(sampler=RandomSampler(range(101)), world_size=2),
    ],
)
def test_ranks_that_fit_together_see_every_sample(group, make):
    first, second = on_both(group, lambda rank: numbers(make(rank)))
    assert set(first + second) == set(range(101)) and len(first + second) <= 102


def test_ranks_may_draw_their_own_samples_or_all_see_everything(group):
    def weighted(_):
        return numbers(loader(sampler=WeightedRandomSampler(torch.ones(101), 40)))

    first, second = on_both(group, weighted)
    assert first != second
    everything = on_both(group, lambda _: numbers(loader(sampler=range(101), world_size=1)))
    assert everything == [list(range(101))] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: loader(shuffle=True),
        lambda: loader(sampler=RandomSampler(range(101)), world_size=2),
        lambda: Mix([loader(shuffle=True)], weights=[1]),
    ],
)
def test_one_rank_may_make_whole_passes_alone_if_all_name_their_epochs(group, make):
    loaders = on_both(group, lambda _: (make(), loader()))

    def run(rank, epoch):
        training, validation = loaders[rank]
        training.set_epoch(epoch)
        seen = numbers(training)
        list(validation)
        if rank == 0:
            list(training), list(validation)
        return seen

    for epoch in range(3):
        first, second = on_both(group, partial(run, epoch=epoch))
        assert set(first + second) == set(range(101))


def test_a_shared_sampler_that_goes_on_drawing_from_each_ranks_generator_is_refused(group):
    class Buckets:
        def __iter__(self):
            for start in range(0, 96, 16):
                yield from (start + torch.randperm(16)).tolist()

    with pytest.raises(ValueError, match="Seed the sampler"):
        on_both(group, lambda _: list(loader(sampler=Buckets(), world_size=2)))


def test_a_state_saved_after_skip_serves_other_ranks():
    def ranks_of(size):
        return [loader(shuffle=True, rank=rank, world_size=size) for rank in range(size)]

    seen = [number for it in ranks_of(2) for number in numbers(islice(it, 5))]
    for resumed in ranks_of(3):
        resumed.load_state_dict(ranks_of(2)[0].skip(5).state_dict())
        seen += numbers(resumed)
    assert set(seen) == set(range(101))


def test_skip_is_refused_where_a_shared_sampler_has_its_own_generator():
    sampler = RandomSampler(range(101), generator=torch.Generator())
    with pytest.raises(ValueError, match="state_dict"):
        loader(sampler=sampler, rank=0, world_size=2).skip(1)


def test_passes_leave_nothing_behind_in_the_store(group):
    loaders, sizes = on_both(group, lambda _: loader(shuffle=True)), []
    for _ in range(3):
        on_both(group, lambda rank: list(loaders[rank]))
        sizes.append(ranks.group_store().num_keys())
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_loader_of_one_rank_alone_runs_and_says_that_it_reads_a_share(group, monkeypatch, rank):
    monkeypatch.setattr(seeds, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(ranks, "_ALONE_SECONDS", 0)
    with group(rank):
        assert len(numbers(loader(shuffle=True, world_size=1))) == 101
        with pytest.warns(FastpipeWarning, match=f"Only rank {rank}.*world_size=1"):
            assert len(numbers(loader(shuffle=True))) == 51


def test_a_very_late_rank_zero_takes_the_seed_in_use(group, monkeypatch):
    monkeypatch.setattr(seeds, "_PATIENCE_SECONDS", 0)
    with group(1):
        second = numbers(loader(shuffle=True))
    with group(0), pytest.warns(FastpipeWarning, match="Pass seed="):
        assert {*numbers(loader(shuffle=True)), *second} == set(range(101))


class Stream(IterableDataset):
    def __init__(self, start, step):
        self.values = range(start, 100, step)

    def __iter__(self):
        return iter(self.values)


class MeantForAll(Stream):
    num_replicas = 1


WHOLE = TensorDataset(torch.arange(100))


def collated(values, collate):
    return DataLoader(values, 4, collate_fn=collate)


def as_images(values):
    return [Image.new("L", (2, 2), value) for value in values]


def among_constants(values):
    return [torch.tensor(values if place == 1 else 0) for place in range(40)]


def as_text(values):
    return {"names": [[str(value)] for value in values]}


@pytest.mark.parametrize(
    ("make", "is_refused"),
    [
        (lambda rank: DataLoader(WHOLE, 4), True),
        (lambda rank: DataLoader(WHOLE, 4, shuffle=True), True),
        (lambda rank: DataLoader(WHOLE, 4, sampler=range(99, 0, -1)), True),
        (lambda rank: DataLoader(Stream(0, 1), 4), True),
        (lambda rank: DataLoader(Stream(rank, 2), 4), False),
        (lambda rank: collated(Stream(rank, 2), as_images), False),
        (lambda rank: collated(Stream(rank, 2), among_constants), False),
        (lambda rank: collated(Stream(rank, 2), as_text), False),
        (lambda rank: collated(Stream(0, 1), as_text), True),
        (lambda rank: DataLoader(MeantForAll(0, 1), 4), False),
        (lambda rank: DataLoader(WHOLE, 4, sampler=DistributedSampler(WHOLE, 1, 0)), False),
        (lambda rank: DataLoader(Subset(WHOLE, range(rank, 100, 2)), 4, True), False),
        (lambda rank: DataLoader(TensorDataset(torch.arange(100)[rank::2]), 4, True), False),
        (lambda rank: DataLoader([{"x": n} for n in range(rank, 100, 2)], 4), False),
        (lambda rank: DataLoader(WHOLE + TensorDataset(torch.tensor([rank])), 4, True), False),
        (lambda rank: DataLoader(WHOLE + TensorDataset(torch.tensor([7])), 4, True), True),
        (lambda rank: [torch.ones(1)] * 9, False),
    ],
)
def test_a_wrapped_dataloader_must_shard(group, make, is_refused):
    def run(rank):
        return len(list(GPUPrefetcher(make(rank), "cpu")))

    if is_refused:
        with pytest.raises(ValueError, match=r"Ranks 0 and 1 get the same samples.*each rank"):
            on_both(group, run)
    else:
        assert min(on_both(group, run)) >= 9


def sharing(rank, world_size, size=101, **arguments):
    sampler = list(reversed(range(size)))
    return loader(sampler=sampler, rank=rank, world_size=world_size, **arguments)


@pytest.mark.parametrize("size", [1, 5, 12, 13, 24, 101])
@pytest.mark.parametrize("option", [{}, {"drop_last": True}, {"even": False}], ids=str)
def test_a_samplers_batches_are_dealt_to_the_ranks(size, option):
    loaders = [sharing(rank, 3, size, **option) for rank in range(3)]
    epochs = [[batch["number"].tolist() for batch in it] for it in loaders]
    assert [*map(len, epochs)] == [*map(len, loaders)]
    joined = [n for step in zip_longest(*epochs, fillvalue=()) for batch in step for n in batch]
    kept = size - size % 12 if "drop_last" in option else size
    assert joined[:kept] == list(reversed(range(size)))[:kept]
    assert len(joined) - kept < (1 if option else 3)
    assert "even" in option or len({tuple(map(len, epoch)) for epoch in epochs}) == 1


def test_a_ragged_batch_sampler_is_dealt_in_whole_batches():
    batches = [[1], [2, 3], [4, 5, 6]]
    shares = [loader(1, batch_sampler=batches, rank=rank, world_size=2) for rank in range(2)]
    assert [*map(numbers, shares)] == [[1, 4, 5, 6], [2, 3, 4, 5, 6]]


def test_a_shared_random_sampler_resumes_from_any_ranks_state():
    def weighted(rank, world_size=2):
        batches = BatchSampler(WeightedRandomSampler(torch.ones(101), 60, False), 4, False)
        return loader(1, batch_sampler=batches, rank=rank, world_size=world_size, seed=3)

    killed, resumed, before = weighted(0), weighted(1), torch.get_rng_state()
    first = numbers(islice(killed, 3))
    assert torch.equal(before, torch.get_rng_state())
    state = json.loads(json.dumps(killed.state_dict()))
    resumed.load_state_dict(state)
    assert numbers(resumed) == numbers(weighted(1))[12:] == numbers(weighted(1).skip(3))
    assert not set(first) & set(numbers(weighted(1)))
    with pytest.raises(ValueError, match="ranks sharing the sampler: saved 2, now 3"):
        weighted(0, 3).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 4), (3, 11), (4, 25), (7, 1), (3, 200)])
def test_under_accelerate_repeats_come_last(monkeypatch, shuffle, world_size, batch_size):
    def ranks_of(size):
        return [loader(batch_size, shuffle, rank=r, world_size=size) for r in range(size)]

    monkeypatch.setattr(frameworks, "accelerate_processes", lambda: world_size)
    passes = [[*iter(it.open_pass().__next__, None)] for it in ranks_of(world_size)]
    steps = [numbers(batch for _, batch in step) for step in zip(*passes, strict=True)]
    steps[-1] = steps[-1][: passes[0][-1][0].remainder]
    seen = [number for step in steps for number in step]
    assert sorted(seen) == list(range(101)) and (shuffle or seen == sorted(seen))

    if len(steps) > 1:
        killed = ranks_of(world_size)[0]
        killed.cursor.record(passes[0][0][0].progress)
        monkeypatch.undo()
        for size in (world_size, 5):
            resumed = ranks_of(size)
            for it in resumed:
                it.load_state_dict(killed.state_dict())
            rest = [numbers(it) for it in resumed]
            assert set(steps[0]).union(*rest) == set(range(101))
            assert size == 5 or rest == [numbers(b for _, b in own[1:]) for own in passes]
