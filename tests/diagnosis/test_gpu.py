"""Bottlenecks planted by a wide margin, on a real device."""

import time

import pytest
import torch
from torch import nn

from fastpipe.diagnosis.measure.measurements import UPLOAD
from tests.diagnosis.loops import Training, batches, diagnose

pytestmark = pytest.mark.gpu


def test_a_tiny_model_is_launch_bound_and_comes_back_unchanged():
    training = Training(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2)).cuda())
    weight, generator = training.model[0].weight.clone(), torch.cuda.get_rng_state()

    def step(batch):
        training([tensor.cuda() for tensor in batch])
        training.model[0].weight.sum().item()
        batch[0].new_zeros((), device="cpu").item()  # waits for nothing

    report = training.diagnose(batches(), step, seconds=3)
    assert report.verdict == "launch"
    assert [call.call for call in report.measurements.synchronisations] == [UPLOAD, ".item()"]
    assert "CUPTI" in str(report.notes)
    assert report.measurements.modules[0].backward > 0
    assert torch.equal(training.model[0].weight, weight)
    assert torch.equal(torch.cuda.get_rng_state(), generator)


def test_large_matrix_products_are_compute_bound():
    matrix = torch.randn(8192, 8192, device="cuda")
    assert diagnose(batches(), lambda batch: matrix @ matrix, seconds=3).verdict == "compute"


def test_large_unpinned_images_are_copy_bound():
    report = diagnose([torch.rand(128, 3, 224, 224)] * 4, lambda x: x.cuda().sum(), seconds=3)
    assert report.verdict == "copy"
    assert {"unpinned", "float-images"} <= {finding.name for finding in report.findings}


def test_a_slow_loader_is_loader_bound():
    def loader():
        while True:
            time.sleep(0.02)
            yield torch.ones(8)

    assert diagnose(loader(), lambda batch: batch.cuda().sum(), seconds=3).verdict == "loader"


def test_a_model_left_on_the_cpu():
    names = [finding.name for finding in Training().diagnose(batches()).findings]
    assert "model-on-cpu" in names


def test_a_step_that_needs_its_batch_on_the_cpu():
    report = diagnose(batches(), lambda batch: batch[0].numpy(), device="cuda")
    assert "batch-on-cpu" in [finding.name for finding in report.findings]
