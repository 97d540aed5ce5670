"""What is particular to Mix. test_promises.py has what it shares with every loader."""

import json
import threading
import time
from collections import namedtuple
from itertools import count, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from fastpipe import GPUPrefetcher, Mix, MultiCameraPipeline, PreloadedLoader, cycle, diagnose
from fastpipe.plan.choices import choices
from tests.loaders.stages import assert_same, numbers

FIXTURE = Path(__file__).parent / "fixtures" / "mix_state_v1.json"


def counting(start, size, batch_size, **arguments):
    data = {"number": torch.arange(start, start + size)}
    return PreloadedLoader(data, batch_size, True, device="cpu", seed=start, **arguments)


def pair(**arguments):
    return Mix([counting(0, 20, 4), counting(100, 7, 2)], **arguments)


def epochs(loader, how_many=3):
    return [batch for _ in range(how_many) for batch in loader]


def sources(batches):
    return [int(batch["source_index"][0]) for batch in batches]


def test_a_batch_joins_one_from_each_and_a_short_loader_carries_on():
    mix = pair()
    batches = epochs(mix)
    assert (len(mix), mix.batch_size) == (5, 6)
    for number, alone in enumerate([counting(0, 20, 4), counting(100, 7, 2)]):
        own = [batch["number"][batch["source_index"] == number].tolist() for batch in batches]
        assert own == [batch["number"].tolist() for batch in epochs(alone, 4)[:15]]


@pytest.mark.parametrize("weights", [[3, 1], [0.01, 0.99], [1, 0]])
def test_shares_are_met_to_within_one_batch(weights):
    mix, share = pair(weights=weights, steps=30, seed=1), weights[1] / sum(weights)
    chosen = np.array([sources(mix) for _ in range(10)])
    assert np.abs(chosen.sum(1) - 30 * share).max() < 1
    assert np.abs(chosen.cumsum(1) - np.arange(1, 31) * share).max() < 1
    assert abs(chosen.sum() - 300 * share) <= 1


def test_weighted_loaders_keep_their_own_order_and_shapes():
    mix = pair(weights=[1, 2], seed=0)
    batches = epochs(mix)
    assert len(mix) == 9 and len(batches) == 27
    for number, alone in enumerate([counting(0, 20, 4), counting(100, 7, 2)]):
        own = [batch for batch in batches if (batch["source_index"] == number).all()]
        assert numbers(own) == numbers(epochs(alone, 5)[: len(own)])
    assert sources(batches) != sources(epochs(pair(weights=[1, 2], seed=1)))


def test_every_rank_makes_the_same_choice_and_a_state_serves_other_ranks():
    def on(rank, world_size):
        ranks = {"rank": rank, "world_size": world_size}
        return Mix([counting(0, 48, 2, **ranks), counting(100, 48, 2, **ranks)], weights=[1, 1])

    ranks, resumed = [on(0, 2), on(1, 2)], on(0, 1)
    first, second = (list(islice(mix, 6)) for mix in ranks)
    assert sources(first) == sources(second)
    resumed.load_state_dict(ranks[1].state_dict())
    rest = list(resumed)
    assert len(rest) == 36
    assert len(set(numbers(first + second + rest))) >= 94


def own_and_torchs(**arguments):
    data = [{"number": number} for number in range(100, 107)]
    return Mix(
        [counting(0, 20, 4), DataLoader(data, 2, sampler=DistributedSampler(data, 1, 0))],
        **arguments,
    )


def nested(**arguments):
    return Mix([counting(200, 9, 3), pair(weights=[1, 1], seed=3)], **arguments)


KINDS = [
    {},
    {"steps": 3},
    {"weights": [2, 3], "seed": 0},
    {"weights": [5, 1], "steps": 4, "seed": 0},
]


@pytest.mark.parametrize("arguments", KINDS, ids=str)
@pytest.mark.parametrize("make", [pair, own_and_torchs, nested])
def test_it_resumes_at_every_batch_with_or_without_a_state(make, arguments):
    expected, length = epochs(make(**arguments)), len(make(**arguments))
    killed = GPUPrefetcher(make(**arguments), "cpu")
    list(killed)
    for done, _ in enumerate(killed, length + 1):
        resumed, skipping = make(**arguments), make(**arguments)
        resumed.load_state_dict(json.loads(json.dumps(killed.state_dict())))
        assert_same(epochs(resumed, 3 - done // length), expected[done:])
        skipping.skip(done % length).set_epoch(done // length)
        assert_same(epochs(skipping, 3 - done // length), expected[done:])


def test_a_stored_state_finishes_its_epoch():
    stored, mix = json.loads(FIXTURE.read_text()), pair(weights=[2, 3])
    mix.load_state_dict(stored["state"])
    assert numbers(mix) == stored["rest"]


def test_the_order_after_a_break_does_not_depend_on_reading_ahead():
    mix, expected = GPUPrefetcher(pair(steps=3), "cpu"), epochs(pair(steps=3))
    next(iter(mix))
    assert_same(list(mix), expected[3:6])


def test_diagnose_leaves_it_where_it_was():
    mix = pair()
    batches = list(mix)
    diagnose(mix, lambda batch: None, device="cpu", seconds=0.05)
    assert_same(batches + epochs(mix, 2), epochs(pair()))


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_look_between_epochs_leaves_dataloaders_with_one_iterator_where_they_were(is_stateful):
    def make():
        torch.manual_seed(0)
        if is_stateful:
            return two_stateful()
        kept = shuffled_by_torch(100, 14, num_workers=1, persistent_workers=True)
        return Mix([counting(0, 12, 4), kept])

    mix = make()
    batches = list(mix)
    with mix.keeping_position():
        next(iter(mix))
    assert_same(batches + epochs(mix, 2), epochs(make()))


@pytest.mark.parametrize("is_nested", [False, True])
def test_under_wrappers_workers_start_on_the_users_thread(monkeypatch, is_nested):
    """A child that another thread forks inherits the locks of the step, and can hang."""
    threads, start = [], DataLoader.__iter__

    def noting(loader):
        threads.append(threading.current_thread())
        with mock.patch.object(loader, "num_workers", 0):  # real ones would only take longer
            return start(loader)

    def make():
        short = shuffled_by_torch(100, 14, num_workers=1)
        return Mix([counting(0, 40, 4), Mix([short], seed=0) if is_nested else short], seed=0)

    monkeypatch.setattr(DataLoader, "__iter__", noting)
    wrapped = GPUPrefetcher(GPUPrefetcher(make(), "cpu"), "cpu")
    assert_same(epochs(wrapped), epochs(make()))
    assert len(threads) > 6 and set(threads) == {threading.current_thread()}
    before = set(threading.enumerate())
    for taken in range(1, 10):  # some of these leave the threads waiting for the user's
        assert len(list(islice(GPUPrefetcher(GPUPrefetcher(make(), "cpu"), "cpu"), taken))) == taken
    assert set(threading.enumerate()) <= before


def test_a_pass_that_waits_to_start_workers_leaves_another_its_order():
    def make():
        return Mix([counting(0, 40, 4), shuffled_by_torch(100, 14, num_workers=1)], seed=0)

    left = iter(wrapped := GPUPrefetcher(mix := make(), "cpu"))
    list(islice(left, len(mix.loaders[1]) - 1))
    time.sleep(0.3)  # for its thread to reach the end of the short loader
    wrapped.set_epoch(0)
    assert_same(list(wrapped), list(make()))


def test_a_replay_memory_may_grow_and_a_stream_needs_no_length():
    memory = [{"number": 100}]
    stream = ({"number": torch.tensor([number])} for number in count())
    mix = Mix([stream, DataLoader(memory)], steps=2)
    assert numbers(mix) == [0, 100, 1, 100]
    memory.append({"number": 101})
    assert numbers(mix) == [2, 100, 3, 101]


def test_a_new_mix_takes_its_loaders_next_epochs():
    loaders = [counting(0, 20, 4), counting(100, 10, 2)]
    expected = epochs(Mix([counting(0, 20, 4), counting(100, 10, 2)]), 2)
    assert_same([*Mix(loaders), *Mix(loaders)], expected)


def test_every_kind_of_value_is_joined():
    Pair = namedtuple("Pair", "x words")

    def batch(n):
        values = Pair(torch.full((n, 2), n, dtype=torch.bfloat16), ["a"] * n)
        return [values, np.full(n, n), {"steps": [("b",) * n, ("c",) * n], "none": None}]

    ((values, array, rest),) = Mix([[batch(1)], [batch(2)]])
    assert (values.x[:, 0].tolist(), values.words, array.tolist()) == (
        [1, 2, 2],
        ["a"] * 3,
        [1, 2, 2],
    )
    assert rest == {"steps": [("b",) * 3, ("c",) * 3], "none": None}


def test_a_list_of_batches_is_left_as_it_was():
    batches = [{"number": torch.arange(2)}]
    assert len(epochs(Mix([batches], weights=[1]), 2)) == 2
    assert list(batches[0]) == ["number"]


def test_cameras_see_each_weighted_loaders_own_layout_and_scale():
    levels, fractions = torch.full((2, 8, 8, 3), 255.0), torch.ones(2, 3, 8, 8)
    mix = Mix([[{"cam": levels}], [{"cam": fractions}]], weights=[1, 1], steps=4)
    for batch in MultiCameraPipeline(mix, "cam", device="cpu"):
        torch.testing.assert_close(batch["cam"], fractions)


def test_cameras_may_follow_it():
    frames = [{"cam": torch.full((2, 8, 8, 3), shade, dtype=torch.uint8)} for shade in (0, 255)]
    (batch,) = MultiCameraPipeline(Mix([frames[:1], frames[1:]]), "cam", crop=4, device="cpu")
    assert batch["cam"].shape == (4, 3, 4, 4)
    assert (batch["cam"].amax((1, 2, 3)) > 0).tolist() == batch["source_index"].bool().tolist()


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"action": torch.zeros(2, 14)}, r"\(7,\).*loaders\[0\].*\(14,\).*loaders\[1\]"),
        ({"action": torch.zeros(2, 7).double()}, r"float32.*loaders\[0\].*float64.*loaders\[1\]"),
        ({"action": torch.zeros(2, 7, device="meta")}, r"cpu.*loaders\[0\].*meta.*loaders\[1\]"),
        ({}, r"loaders\[0\].*absent in loaders\[1\]"),
    ],
)
def test_batches_that_cannot_be_joined_are_refused_by_name(other, said):
    with pytest.raises(ValueError, match=rf"batch\['action'\].*{said}.*weights="):
        list(Mix([[{"action": torch.zeros(2, 7)}], [other]]))


def test_mistakes_are_refused():
    loader, own_index = counting(0, 4, 2), [{"source_index": torch.zeros(1)}]
    for error, said, make in [
        (TypeError, "list of one or more", lambda: Mix(loader)),
        (ValueError, "same loader twice", lambda: Mix([loader, GPUPrefetcher(loader)])),
        (ValueError, "one entry for each", lambda: pair(weights=[1])),
        (ValueError, "not negative", lambda: pair(weights=[1, -1])),
        (TypeError, "steps=", lambda: Mix([iter([]), loader], weights=[1, 1])),
        (ValueError, r"loaders\[1\].*no batches", lambda: list(Mix([loader, []]))),
        (ValueError, "'source_index' already", lambda: list(Mix([own_index]))),
        (ValueError, "steps: saved", lambda: pair().load_state_dict(pair(steps=2).state_dict())),
        (ValueError, "a Mix's state", lambda: pair().load_state_dict(loader.state_dict())),
    ]:
        with pytest.raises(error, match=said):
            make()


def shuffled_by_torch(start, size, kind=DataLoader, **arguments):
    return kind([{"number": n} for n in range(start, start + size)], 2, True, **arguments)


def two_of_torchs(**arguments):
    return Mix([shuffled_by_torch(0, 10), shuffled_by_torch(100, 7)], **arguments)


def with_a_random_sampler(**arguments):
    data, sampler = {"number": torch.arange(7)}, RandomSampler(range(7))
    own = PreloadedLoader(data, 2, sampler=sampler, device="cpu")
    return Mix([GPUPrefetcher(shuffled_by_torch(100, 10), "cpu"), own], **arguments)


def two_stateful(**arguments):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    return Mix([shuffled_by_torch(0, 10, kind), shuffled_by_torch(100, 7, kind)], **arguments)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("arguments", [{}, {"weights": [4, 1], "steps": 5}], ids=str)
@pytest.mark.parametrize("make", [two_of_torchs, with_a_random_sampler, two_stateful])
def test_loaders_that_draw_their_order_resume_while_the_training_draws_too(make, arguments):
    torch.manual_seed(0)
    killed, batches, states = GPUPrefetcher(make(**arguments), "cpu"), [], []
    for batch in islice(cycle(killed), 11):
        torch.rand(1)
        batches.append(batch)
        states.append(killed.state_dict())
    for done, state in enumerate(states[:6], 1):
        resumed = make(**arguments)
        resumed.load_state_dict(state)
        assert_same([*islice(cycle(resumed), 11 - done)], batches[done:])
    with pytest.raises(ValueError, match="state_dict"):
        killed.skip(1)


def test_a_sampler_that_draws_from_numpy_finishes_its_epoch():
    class Shuffler:
        def __iter__(self):
            yield from np.random.permutation(8).tolist()

    def make():
        data = [{"number": number} for number in range(8)]
        return Mix([DataLoader(data, 2, sampler=Shuffler()) for _ in range(2)])

    killed, resumed = make(), make()
    batches = iter(killed)
    next(batches)
    resumed.load_state_dict(killed.state_dict())
    assert_same(list(resumed), list(batches))


def test_a_first_loaders_sampler_moves_on_under_cycle_and_the_others_carry_on():
    def make():
        data = [{"number": number} for number in range(8)]
        first = DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0))
        return Mix([first, counting(100, 9, 3)])

    cycled, looped = [*islice(cycle(make()), 3)], epochs(make())
    assert len({tuple(numbers([batch])[:8]) for batch in cycled}) == 3
    for batches in (cycled, looped):
        assert sorted(n for n in numbers(batches) if n >= 100) == list(range(100, 109))


def test_a_new_mix_saves_where_its_loaders_stand():
    loaders, resumed = [counting(0, 20, 4), counting(100, 7, 2)], pair()
    list(Mix(loaders))
    mix = Mix(loaders)
    resumed.load_state_dict(mix.state_dict())
    assert_same(list(resumed), list(mix))


@pytest.mark.parametrize("weights", [[5, 3, 2], [1, 1, 1, 1, 6], [0.7, 0.25, 0.05], [9, 0, 1]])
def test_every_first_part_of_an_epoch_meets_the_shares(weights):
    shares = np.array(weights) / sum(weights)
    for epoch in range(10):
        counts = np.eye(len(weights))[[*choices(weights, 60, epoch, 0)]].cumsum(0)
        assert np.abs(counts - np.arange(1, 61)[:, None] * shares).max() < 1 + 1e-9


def test_values_with_another_first_axis_are_not_joined():
    batch = {"label": torch.zeros(2), "images": [torch.zeros(3, 4, 4)] * 2}
    with pytest.raises(ValueError, match=r"batch\['images'\]\[0\].*3 rows.*loaders\[0\].*2"):
        list(Mix([[batch], [batch]]))


def test_a_loader_without_a_batch_size_leaves_the_mix_without_one():
    assert Mix([counting(0, 4, 2), DataLoader(range(4), None)]).batch_size is None
