"""What CUDA would do, on made-up traces and on tensors without memory."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import DeviceType
from torch.overrides import TorchFunctionMode

from fastpipe.diagnosis.measure import batch_stream, clock
from fastpipe.diagnosis.measure.measurements import UPLOAD
from fastpipe.diagnosis.measure.snapshot import restoring
from fastpipe.diagnosis.measure.step_details import lingering_profiler
from fastpipe.diagnosis.measure.synchronisations import find_synchronisations
from fastpipe.diagnosis.measure.tracing import events_of, summarise
from fastpipe.diagnosis.report.result import report_on
from tests.diagnosis.given import given
from tests.diagnosis.loops import batches, diagnose

META = torch.device("meta")


@pytest.mark.parametrize("marks_labels", [True, False], ids=["torch", "older torch"])
def test_compiled_kernels_count_though_the_host_has_events_of_their_names(marks_labels):
    def raw(name, start, end, device, label=False):
        facts = {"name": name, "start_ns": start * 10**5, "duration_ns": (end - start) * 10**5}
        facts |= {"device_type": device, "start_thread_id": 0}
        facts |= {"is_user_annotation": label} if marks_labels else {}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    events = [
        raw("Optimizer.step#SGD.step", 0, 3, DeviceType.CPU, label=True),
        raw("triton_poi_fused_gelu_0", 1, 2, DeviceType.CPU),
        raw("Optimizer.step#SGD.step", 0, 100, DeviceType.CUDA, label=True),
        raw("triton_poi_fused_gelu_0", 1, 71, DeviceType.CUDA),
        raw("gemm", 71, 100, DeviceType.CUDA),
    ]
    trace = summarise(events_of(events), 0.01, 1, "cuda")
    assert trace.busy == pytest.approx(9.9e-3)
    assert report_on(given(10, 10, 10, busy=trace.busy * 1000)).verdict == "compute"


def test_blocking_copies_to_the_device_are_synchronisations():
    host, there = torch.ones(2), torch.ones(2, device=META)

    def work():
        host.to(META)
        there.copy_(host)
        torch.tensor([1.0], device=META)
        there.new_tensor([1.0])
        host.to(META, non_blocking=True), there.copy_(host, True), there.copy_(there)
        there.to(torch.half), host.to(torch.half), torch.tensor([1.0]), torch.ones(2, device=META)

    first = inspect.getsourcelines(work)[1]
    found = find_synchronisations(work, 1, META)
    assert [(it.call, it.line - first) for it in found] == [(UPLOAD, line) for line in (1, 2, 3, 4)]
    report = report_on(given(21, 20, 20, busy=4, synchronisations=found[:1]))
    assert "non_blocking=True" in str(report)


def test_ranks_exchange_figures_on_their_own_device(monkeypatch):
    places = []

    def tensor(values, dtype, device):
        places.append(str(device))
        return SimpleNamespace(tolist=lambda: values)

    answers = {"is_initialized": True, "get_world_size": 2, "get_backend_config": "cuda:nccl"}
    for name, answer in (answers | {"all_reduce": None, "get_rank": 1}).items():
        monkeypatch.setattr(clock.dist, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(clock, "resolve_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(clock.Clock, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "tensor", tensor)
    diagnose(["batch"], len, device="meta", seconds=0.01)
    assert set(places) == {"meta"}


def test_the_report_says_that_the_profiler_may_stay(monkeypatch):
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    assert "new process" in str(lingering_profiler(torch.device("cuda", 0)))
    assert "CUPTI" not in str(diagnose(batches(), len, seconds=0.01).notes)
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    assert lingering_profiler(torch.device("cuda", 0)) == []


@pytest.mark.parametrize("already_stale", [False, True])
def test_a_gradient_that_a_graph_has_taken_back(already_stale):
    stale = []

    class Graph(TorchFunctionMode):
        """As in torch/_inductor/cudagraph_trees.py, a run makes the last one's outputs raise."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if args and any(args[0] is output for output in stale):
                raise RuntimeError("overwritten by a subsequent run")
            return func(*args, **(kwargs or {}))

    model = nn.Linear(2, 1)
    model(torch.tensor([3.0, 4.0])).backward()
    stale += [model.weight.grad] * already_stale
    with Graph(), restoring(model, [], None):
        stale.append(model.weight.grad)
        model.zero_grad()
    assert model.weight.grad is not stale[0]
    assert model.bias.grad.tolist() == [1]
    assert model.weight.grad is None if already_stale else model.weight.grad.tolist() == [[3, 4]]


def test_waiting_for_the_device_is_not_loading(monkeypatch):
    now = SimpleNamespace(wall=0.0, behind=0.0)
    monkeypatch.setattr(batch_stream, "perf_counter", lambda: now.wall)
    monkeypatch.setattr(batch_stream, "seconds_behind_device", lambda: now.behind)

    def prefetched():
        while True:
            now.wall, now.behind = now.wall + 10, now.behind + 9
            yield "batch"

    batches = batch_stream.BatchStream(prefetched(), one_pass=True)
    for _ in range(3):
        batches.advance()
    assert (batches.starting, batches.waited) == (1, 2)
