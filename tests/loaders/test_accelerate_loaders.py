"""Wrappers around a DataLoader that Accelerate has prepared."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from fastpipe import GPUPrefetcher, diagnose, watch

accelerate = pytest.importorskip("accelerate")


def prepared(shuffle=False, seedable=False):
    torch.manual_seed(0)
    config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator, accelerator.prepare(DataLoader(torch.arange(10.0), 2, shuffle))


@pytest.mark.parametrize("wrap", [GPUPrefetcher, watch, lambda x: GPUPrefetcher(watch(x))])
def test_the_epoch_ends_at_its_last_batch(wrap):
    """Accelerate syncs gradients, and trims gathered metrics, by this flag."""
    accelerator, loader = prepared()
    ends = [accelerator.gradient_state.end_of_dataloader for _ in wrap(loader)]
    assert ends == [False] * 4 + [True]


def test_a_later_epoch_resumes_in_its_own_order():
    unbroken, resumed = (GPUPrefetcher(prepared(True, True)[1], "cpu") for _ in range(2))
    first, batches = list(unbroken), iter(unbroken)
    begun = list(islice(batches, 2))
    state = unbroken.state_dict()
    rest = list(batches)
    assert (state["epoch"], state["batch"]) == (1, 2)
    assert not torch.equal(torch.cat(first), torch.cat(begun + rest))
    resumed.load_state_dict(state)
    assert torch.equal(torch.cat(list(resumed)), torch.cat(rest))


def test_a_plain_shuffle_resumes():
    killed, resumed = (GPUPrefetcher(prepared(shuffle=True)[1], "cpu") for _ in range(2))
    batches = iter(killed)
    next(batches)
    resumed.load_state_dict(killed.state_dict())
    assert torch.equal(torch.cat(list(batches)), torch.cat(list(resumed)))


def test_diagnose_takes_it():
    steps = []
    diagnose(prepared()[1], steps.append, device="cpu", seconds=0.3)
    assert steps[0].tolist() == [0, 1]
