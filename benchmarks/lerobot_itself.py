"""Runs in LeRobot's own environment. Each line of input names a function here and its arguments."""

import json
import multiprocessing
import sys
import time
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from tests.datasets import lerobot_trainer

BATCH = 32


def shuffled(root, workers, delta_timestamps=None, resize=None):
    dataset = LeRobotDataset(
        "bench/g1",
        root,
        delta_timestamps=delta_timestamps,
        image_transforms=resize and v2.Resize(resize, antialias=True),
        return_uint8=True,
    )
    return iter(DataLoader(dataset, BATCH, shuffle=True, num_workers=workers))


def rate(seconds, workers, **arguments):
    """Samples a second, once every worker has started and opened its decoders."""
    batches, burst = shuffled(workers=workers, **arguments), max(1, workers)
    for _ in range(burst):
        next(batches)
    began, samples = time.perf_counter(), 0
    for count, batch in enumerate(batches, 1):
        samples += len(batch["index"])
        if count % burst == 0 and time.perf_counter() - began > seconds:
            break
    return samples / (time.perf_counter() - began)


def first_batch(**arguments):
    began = time.perf_counter()
    batches = shuffled(**arguments)
    next(batches)
    return time.perf_counter() - began


def train(loader, log, options):
    """For each step, the seconds of waiting for data, of preprocessing and of the update."""
    sys.argv[1:] = options
    torch.set_num_threads(1)
    lerobot_trainer.main(loader, log)
    return [line["seconds"] for line in json.loads(Path(f"{log}.0").read_text())]


def answer(name, arguments):
    result = globals()[name](**arguments)
    print(json.dumps(result), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    sys.stdout = sys.stderr
    for line in sys.stdin:
        # Each in a fork: decoders that LeRobot has opened in a process crash its later workers.
        call = multiprocessing.get_context("fork").Process(target=answer, args=json.loads(line))
        call.start()
        call.join()
        if call.exitcode:
            sys.exit(call.exitcode)
