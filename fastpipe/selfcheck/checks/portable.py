"""Checks that run on any device."""

import threading
from collections.abc import Iterator

import numpy as np
import torch

from fastpipe.batches.nested import leaves
from fastpipe.loaders.preloaded import PreloadedLoader
from fastpipe.loaders.wrappers.prefetch import GPUPrefetcher
from fastpipe.selfcheck.checks import expect


def nested_batches(device: torch.device) -> str:
    random = np.random.default_rng(0)
    batches = [
        {
            "image": torch.from_numpy(random.integers(0, 256, (8, 32, 32, 3), np.uint8)),
            "more": [random.random((8, 7), np.float32)[:, ::2], (torch.arange(n) % 2 == 0,)],
        }
        for n in range(50)
    ]
    arrived = list(GPUPrefetcher(batches, device))
    expect(len(arrived) == len(batches), f"{len(arrived)} of {len(batches)} batches arrived")
    for sent, received in zip(leaves(batches), leaves(arrived), strict=True):
        expect(received.device == device, f"a tensor arrived on {received.device}")
        expect(np.array_equal(received.cpu().numpy(), sent), "a tensor arrived with other values")
    return f"{len(batches)} batches arrived intact"


def loading_overlaps(device: torch.device) -> str:
    second_loaded = threading.Event()

    def source() -> Iterator[torch.Tensor]:
        yield torch.zeros(1)
        second_loaded.set()
        yield torch.ones(1)

    for _ in GPUPrefetcher(source(), device):
        expect(second_loaded.wait(5), "no batch was loaded during the step")
    return "the next batch was loaded during the step"


def preloading(device: torch.device) -> str:
    numbers = np.arange(1000)
    dtypes = ["uint8", "int64", "float16", "float32"] + ["uint16"] * (device.type != "mps")
    data = {dtype: (numbers[:, None] * [1, 61]).astype(dtype) for dtype in dtypes}
    loader = PreloadedLoader({"number": numbers, **data}, 64, shuffle=True, device=device)
    for name, stage in (("alone", loader), ("prefetched", GPUPrefetcher(loader, device))):
        batches = list(stage)
        order = np.concatenate([batch["number"].cpu().numpy() for batch in batches])
        expect(np.array_equal(np.sort(order), numbers), f"{name}: an epoch lost samples")
        for dtype, values in data.items():
            gathered = np.concatenate([batch[dtype].cpu().numpy() for batch in batches])
            expect(np.array_equal(gathered, values[order]), f"{name}: wrong {dtype} values")
    return f"shuffled epochs of {', '.join(dtypes)} were right"
