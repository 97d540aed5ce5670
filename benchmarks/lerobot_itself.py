"""Runs in LeRobot's own environment. Each line of input names a function here and its arguments."""

import json
import multiprocessing
import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader
from torchvision.transforms import v2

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


def act_losses(programs, steps):
    """Of a small ACT, trained from the `dataset` and `loader` that each program makes."""
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    losses = []
    for program in programs:
        exec(program, made := {})
        dataset, batches = made["dataset"], iter(made["loader"])
        torch.manual_seed(0)
        config = ACTConfig(
            chunk_size=10,
            n_action_steps=10,
            dim_model=64,
            dim_feedforward=128,
            pretrained_backbone_weights=None,
            device="cpu",
        )
        policy = make_policy(config, ds_meta=dataset.meta).train()
        prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
        optimizer = torch.optim.AdamW(policy.parameters(), 1e-4)
        losses.append([])
        for _ in range(steps):
            loss, _ = policy(prepare(next(batches)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses[-1].append(loss.item())
    return losses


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
