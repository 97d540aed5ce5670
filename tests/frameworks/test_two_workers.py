"""Ray Train and the Hugging Face Trainer, each on two CPU workers."""

import json
import re

import pytest

from tests.frameworks.conftest import ROOT
from tests.loaders.stages import make_stage


def test_a_killed_ray_worker_resumes_with_the_unbroken_runs_batches(python, store, tmp_path):
    from tests.frameworks.on_ray import doubled, plain

    python("-m", "tests.frameworks.on_ray", store)
    assert (tmp_path / "killed").exists()
    first_epoch = set()
    for rank in range(2):
        seen = [*map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines())]
        alone = make_stage(
            "whole stack", store, 8, True, transform=doubled, rank=rank, world_size=2
        )
        assert seen == [plain(batch) for _ in range(3) for batch in alone]
        first_epoch.update(*(batch["number"] for batch in seen[:5]))
    assert first_epoch == set(range(75))


def test_the_ray_example_learns(python):
    output = python(ROOT / "examples" / "ray_train.py", "--steps", "30")
    assert float(re.search(r"step 30: loss ([\d.]+)", output)[1]) < 0.9


def test_the_trainer_resumes_with_the_unbroken_runs_batches(python, store, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python(*launch, "-m", "tests.frameworks.on_trainer", store)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for first in (0, 10, 20):
        batches = [b for result in results for b in result["None"]["seen"][first : first + 10]]
        epoch = [number for batch in batches for number in batch]
        assert set(epoch) == set(range(75)) and len(epoch) == 76
    for result in results:
        unbroken = result["None"]
        assert unbroken["seen"][:10] != unbroken["seen"][10:20]
        for checkpoint, done in [("run/checkpoint-4", 10), ("run/checkpoint-6", 16)]:
            assert result[checkpoint]["seen"] == unbroken["seen"][done:]
            assert result[checkpoint]["weight"] == pytest.approx(unbroken["weight"], abs=1e-7)
