import inspect
import pprint
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastpipe.diagnosis.measure import modules
from fastpipe.diagnosis.measure.clock import Clock
from fastpipe.diagnosis.measure.environment import CpuMeter, count_others
from fastpipe.diagnosis.measure.tracing import Event, summarise
from tests.diagnosis.loops import Training, batches, diagnose


def test_synchronisations_are_found_at_their_lines():
    training = Training()

    def step(batch):
        x = batch[0]
        x.sum().item(), x.mean().item()
        x.tolist()
        x.cpu().numpy()
        if x.sum() > 1e9:
            pass
        x[x > 0]
        f"{x.sum():.2f}"
        float(x[0, 0])
        training(batch)  # AdamW reads its step counts, which a GPU would not hold

    first = inspect.getsourcelines(step)[1]
    found = diagnose(batches(), step).measurements.synchronisations
    assert [(call.call, call.line - first, call.per_step) for call in found] == [
        (".item()", 2, 2),
        (".tolist()", 3, 1),
        (".cpu()", 4, 1),
        ("bool()", 5, 1),
        ("mask indexing", 7, 1),
        ("printing a tensor", 8, 1),
        ("float()", 9, 1),
    ]
    assert found[1].source == "x.tolist()"
    assert found[0].file.endswith("diagnosis/test_probes.py")


def test_operations_are_counted_once_however_they_nest():
    def step(batch):
        for _ in range(7):
            nn.functional.linear(batch[0], batch[0])

    assert diagnose(batches(), step).measurements.trace.operations == 7


def test_the_optimizer_is_recognised_without_being_passed():
    looped, fused = (
        diagnose(batches(), Training(fused=fused)).measurements.trace for fused in (False, True)
    )
    assert (looped.optimizer, looped.optimizer_fused) == ("AdamW", False)
    assert (fused.optimizer, fused.optimizer_fused) == ("AdamW", True)
    assert fused.optimizer_operations < 10 < looped.optimizer_operations < looped.operations


def event(name, start, end, **others):
    return Event(name, start * 1e-6, end * 1e-6, **others)


def test_arithmetic_on_a_cpu_is_what_exceeds_the_fixed_cost():
    events = [
        event("aten::linear", 0, 520),
        event("aten::t", 2, 6),
        event("aten::addmm", 6, 516),
        event("aten::relu", 530, 538),
        event("aten::mm", 100, 210, thread=2),
        event("autograd::engine::evaluate_function: MmBackward0", 50, 900, thread=2),
    ]
    trace = summarise(events, 1e-3, 1, "cpu")
    assert (trace.operations, trace.busy) == (3, pytest.approx(600e-6))


def test_busy_time_on_a_gpu_is_the_union_of_its_kernels():
    host = [event("Optimizer.step#SGD.step", 0, 900), event("aten::add_", 10, 20)]
    gpu = [
        event("Optimizer.step#SGD.step", 0, 1000, on_gpu=True, is_label=True),
        event("gemm", 100, 300, on_gpu=True),
        event("on another stream", 150, 200, on_gpu=True),
        event("add", 250, 400, on_gpu=True),
        event("add", 900, 1000, on_gpu=True),
    ]
    assert summarise(host + gpu, 1e-3, 2, "cuda").busy == pytest.approx(200e-6)
    assert summarise(host, 1e-3, 2, "cuda").busy is None


def test_a_profiler_of_the_users_own_is_left_running():
    with torch.autograd.profiler.profile():
        report = diagnose(batches(), len, seconds=0.01)
        assert torch.autograd._profiler_enabled()
    assert report.measurements.trace is None
    assert "Another profiler" in str(report.notes)


def test_compiled_code_is_not_compiled_again(never_short_of_time):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    training = Training(torch.compile(nn.Sequential(nn.Linear(8, 2)), backend=backend))
    measured = training.diagnose(batches()).measurements
    assert len(graphs) == 1
    assert measured.trace.compiled
    assert measured.larger_batches == []
    assert Training().diagnose(batches()).measurements.larger_batches


def test_time_is_charged_to_the_module_that_spent_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(modules, "perf_counter", lambda: now[0])

    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs, forward, backward):
            now[0] += forward
            context.seconds = backward
            return inputs.clone()

        @staticmethod
        def backward(context, gradient):
            now[0] += context.seconds
            return gradient, None, None

    class Spending(nn.Module):
        def __init__(self, *costs):
            super().__init__()
            self.costs = costs

        def forward(self, inputs):
            return Spend.apply(inputs, *self.costs)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.unused = Spending(1, 10), Spending(5, 5)
            self.block = nn.Sequential(Spending(2, 20), nn.ReLU(inplace=True))

        def forward(self, inputs):
            between = Spend.apply(self.twice(inputs), 100, 1000)
            return self.twice(self.block(between) + between)

    model = Model()

    def step(batch):
        Spend.apply(model(Spend.apply(batch, 7, 7)), 7, 7).sum().backward()

    inputs = [torch.ones(2, requires_grad=True)] * 2
    times = modules.time_modules(model, step, inputs, Clock(1, distributed=False))
    assert {time.name: (time.forward, time.backward) for time in times} == {
        "model": (104, 1040),
        "twice": (2, 20),
        "block": (2, 20),
        "block.0": (2, 20),
        "block.1": (0, 0),
    }


def test_only_a_fixed_module_before_all_training_is_frozen():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("early", "head", "late", "teacher")})
    for name in ("early", "late", "teacher"):
        model[name].requires_grad_(False)

    def step(batch):
        output = model["late"](model["head"](model["early"](batch[0])))
        (output - model["teacher"](batch[0])).sum().backward()
        model["teacher"].weight.data.add_(0.01)

    found = diagnose(batches(), step, model=model).measurements.modules
    assert [module.name for module in found if module.frozen] == ["early"]
    assert len(found) == 4


def test_other_processes_on_our_gpu_alone_are_counted():
    listing = "GPU-aaa, 10\nGPU-aaa, 11\nGPU-aaa, 12\nGPU-bbb, 13\n"
    assert [count_others(listing, uuid) for uuid in ("aaa", "bbb", "ccc")] == [2, 0, 0]
    assert count_others("No devices were found\nsorry\n", "") == 0


@pytest.mark.parametrize(
    ("wall", "idle", "ours", "crowded"),
    [(1.0, 0.0, 1.0, True), (1.0, 1.0, 1.0, False), (1.0, 0.0, 1.9, False), (0.01, 0, 0, False)],
)
def test_a_crowded_machine_is_noticed(monkeypatch, wall, idle, ours, crowded):
    readings = iter([(5.0, 5.0, 5.0), (5 + wall, 5 + idle, 5 + ours)])
    monkeypatch.setattr(CpuMeter, "_read", staticmethod(lambda: next(readings)))
    monkeypatch.setattr("psutil.cpu_count", lambda: 2)
    assert CpuMeter().is_crowded(threads=2) == crowded


def test_a_librarys_synchronisation_is_named_at_the_users_line():
    training, scaler = Training(), torch.amp.GradScaler("cpu")

    def step(batch):
        pprint.pformat(batch[0])
        torch.distributions.Normal(batch[0], 1, validate_args=True)
        scaler.scale(training.model(batch[0]).sum()).backward()
        scaler.step(training.optimizer), scaler.update()

    report = diagnose(batches(), step)
    first = inspect.getsourcelines(step)[1]
    assert [(it.call, it.line - first) for it in report.measurements.synchronisations] == [
        ("printing a tensor inside pprint", 1),
        ("bool() inside torch.distributions", 2),
        (".item() inside torch.amp", 4),
    ]
    assert "validate_args" in str(report)


def test_a_closure_is_not_the_optimizers_time():
    events = [
        event("Optimizer.step#SGD.step", 0, 1000),
        event("aten::mm", 10, 300),
        event("autograd::engine::evaluate_function: MmBackward0", 310, 900, thread=2),
        event("aten::add_", 910, 990),
    ]
    trace = summarise(events, 1e-3, 1, "cpu")
    assert (trace.optimizer_operations, trace.optimizer_seconds) == (1, pytest.approx(100e-6))


def test_autocast_inside_the_step_is_recorded():
    def mixed(batch):
        with torch.autocast("cpu", torch.bfloat16):
            batch[0] @ batch[0].T

    flags = [diagnose(batches(), step).measurements.setup.flags for step in (mixed, Training())]
    assert [it["autocast"] for it in flags] == ["bfloat16", False]


def test_a_closer_look_that_runs_out_of_memory_is_left_out():
    """As the uncompiled run of compiled code may."""
    training = Training()

    def step(batch):
        if training.model._forward_hooks:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        training(batch)

    report = training.diagnose(batches(), step)
    assert report.measurements.trace.operations > 0
    assert "out of memory" in str(report.notes)


def test_a_wrapped_models_modules_keep_their_names():
    training = Training(nn.DataParallel(nn.Sequential(nn.Linear(8, 2))).cpu())
    training.model.device_ids = []
    found = training.diagnose(batches()).measurements.modules
    assert [(it.name, it.kind) for it in found] == [("model", "Sequential"), ("0", "Linear")]


@pytest.mark.filterwarnings("error")
def test_complex_weights_raise_no_warning():
    model = nn.Linear(8, 2, dtype=torch.cfloat)
    assert diagnose(batches(), lambda batch: model(batch[0] * 1j), model=model).measurements.modules


def test_a_checkpointed_module_between_updates_is_not_frozen():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))

    def step(batch):
        hidden = checkpoint(model[0], batch[0].requires_grad_(), use_reentrant=True)
        with ThreadPoolExecutor(1) as pool:  # on CUDA, backward has a thread of its own
            pool.submit(model[1](hidden).sum().backward).result()

    found = diagnose(batches(), step, model=model).measurements.modules
    assert [module.frozen for module in found] == [False, False]
