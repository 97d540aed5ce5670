"""One of two DDP ranks that differ in speed and in data. Prints what it saw as JSON."""

import json
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from tests.diagnosis.loops import Training, batches, diagnose


class Slow(list):
    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.005)
            yield batch


def failing():
    yield from batches(3)
    raise OSError("disk")


def attempt(loader):
    training = Training(nn.parallel.DistributedDataParallel(nn.Linear(8, 2)))
    calls = []
    before = training.model.module.weight.clone()
    try:
        report = training.diagnose(
            loader, lambda batch: calls.append(training(batch)), seconds=0.15
        )
        real = report.measurements.real
        outcome = real and real.seconds
    except (OSError, RuntimeError, ValueError) as error:
        outcome = str(error)
    restored = torch.equal(training.model.module.weight, before)
    training(batches(2)[dist.get_rank()])  # hangs or fails if the ranks are out of step
    weights = training.model.module.weight.tolist()
    return {"outcome": outcome, "steps": len(calls), "restored": restored, "weights": weights}


if __name__ == "__main__":
    rank, store = int(os.environ["RANK"]), dist.FileStore(sys.argv[1], 2)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30)
    )
    seen = {
        "uneven": attempt(Slow(batches(7, 6)) if rank else batches(3)),
        "runs out": attempt(iter(batches(4)) if rank else batches(50)),
        "empty": attempt([] if rank else batches()),
        "fails": attempt(failing() if rank else batches()),
    }
    if rank == 0:
        seen["alone"] = diagnose(batches(), len, distributed=False).measurements.real.steps
    dist.barrier()
    print(json.dumps(seen))
    dist.destroy_process_group()
