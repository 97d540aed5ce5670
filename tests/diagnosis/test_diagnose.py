"""Awkward loaders and steps. Nothing here depends on how long anything takes."""

import multiprocessing
import threading
import time
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import fastpipe
from fastpipe.diagnosis.measure import batch_stream, clock, experiments
from tests.diagnosis.given import images
from tests.diagnosis.loops import Training, batches, diagnose


class Simulation:
    """A loader with workers and a queue, and a step, on a clock that only they move."""

    def __init__(self, monkeypatch, *, load, step, workers=0, length=10**6, start=0.0):
        self.now, self.step_seconds, self.busy_until = 0.0, step, 0.0
        for module in (clock, batch_stream):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        monkeypatch.setattr(experiments.Experiments, "_contend", lambda _: None)
        simulation = self

        class Loader(DataLoader):
            def __iter__(self):
                simulation.now += start
                depth = 8 * workers
                ready = [simulation.now + load * (1 + i // workers) for i in range(depth)]
                for number in range(length):
                    if workers:
                        simulation.now = max(simulation.now, ready[number])
                        ready.append(max(simulation.now, ready[-workers]) + load)
                        simulation.busy_until = ready[-1]
                    else:
                        simulation.now += load
                    try:
                        yield "batch"
                    except GeneratorExit:
                        simulation.busy_until = 0.0
                        raise

        self.loader = Loader(
            range(length), num_workers=workers, prefetch_factor=(workers and 8) or None
        )

    def step(self, batch):
        self.now += self.step_seconds


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("loop", "real", "alone"),
    [
        ({"load": 0.03, "step": 0.01}, 0.04, 0.03),
        ({"load": 0.12, "step": 0.01, "workers": 4}, 0.03, 0.03),
        ({"load": 0.048, "step": 0.01, "workers": 4}, 0.012, 0.012),  # its queue drains slowly
        ({"load": 0.08, "step": 0.03, "workers": 4}, 0.03, 0.02),  # hidden
        ({"load": 0.0, "step": 0.01, "length": 5, "start": 0.1}, 0.03, 0.02),
        ({"load": 0.0, "step": 0.01, "length": 1, "start": 0.1}, 0.11, 0.1),
    ],
)
def test_timings_of_a_simulated_loop(monkeypatch, loop, real, alone):
    # Where loading is free, a block of the loader alone needs some time to pass.
    simulation = Simulation(monkeypatch, **{**loop, "load": loop["load"] or 1e-4})
    measured = fastpipe.diagnose(simulation.loader, simulation.step, seconds=10).measurements
    assert measured.host_replay.seconds == pytest.approx(loop["step"])
    assert measured.real.seconds == pytest.approx(real, rel=0.03)
    assert measured.loader_alone.seconds == pytest.approx(alone, rel=0.03)
    assert 6 < simulation.now < 12


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("load", "first_step"), [(0.3, 0), (2, 0), (2, 60)])
def test_slow_workers_neither_slow_the_replay_nor_overrun(monkeypatch, load, first_step):
    simulation = Simulation(monkeypatch, load=load, step=0.005, workers=8)
    extra = iter([first_step])

    def step(batch):  # at half speed beside the workers
        simulation.now += next(extra, 0) + 0.005 * (1 + (simulation.now < simulation.busy_until))

    measured = fastpipe.diagnose(simulation.loader, step, seconds=10).measurements
    assert measured.host_replay.seconds == pytest.approx(0.005)
    assert measured.real.seconds == pytest.approx(load / 8, rel=0.05)
    assert measured.loader_alone.seconds == pytest.approx(load / 8, rel=0.05)
    assert simulation.now - first_step - load < 13


def test_persistent_workers_have_ended_before_the_step_is_profiled():
    children, profiled_beside = set(multiprocessing.active_children()), []

    def step(batch):
        if torch.autograd._profiler_enabled():
            profiled_beside.extend(set(multiprocessing.active_children()) - children)

    diagnose(DataLoader(range(99), 2, num_workers=1, persistent_workers=True), step)
    assert profiled_beside == []


def on_a_simulated_device(monkeypatch, *, load, copy, kernels, takes_moved=True):
    """The host queues kernels and goes on, as it does on a GPU."""
    simulation, busy_until = Simulation(monkeypatch, load=load, step=0.001), 0.0

    def synchronize(_):
        simulation.now = max(simulation.now, busy_until)

    def step(batch):
        nonlocal busy_until
        assert takes_moved or batch != "moved", "needs its batch on the host"
        simulation.now += 0.001 + (0 if batch == "moved" else copy)
        busy_until = max(simulation.now, busy_until) + kernels

    monkeypatch.setattr(clock.Clock, "synchronize", synchronize)
    monkeypatch.setattr(experiments, "move_blocking", lambda batch, device: "moved")
    monkeypatch.setattr(experiments, "describe", lambda batch: [images()])
    return fastpipe.diagnose(simulation.loader, step, device="meta", seconds=10)


def test_a_slow_copy_is_told_from_the_loader(monkeypatch):
    report = on_a_simulated_device(monkeypatch, load=0.01, copy=0.03, kernels=0.0)
    assert report.verdict == "copy"
    assert report.parts["copy"].seconds == pytest.approx(0.03)
    assert report.parts["loader"].seconds == pytest.approx(0.01, rel=0.01)


def test_loading_that_overlaps_the_devices_work_costs_nothing(monkeypatch):
    report = on_a_simulated_device(monkeypatch, load=0.15, copy=0.0, kernels=0.2)
    assert report.parts["loader"].gain == pytest.approx(1, abs=0.01)


def test_a_step_that_refuses_a_moved_batch(monkeypatch):
    report = on_a_simulated_device(monkeypatch, load=0.1, copy=0, kernels=0, takes_moved=False)
    assert (report.verdict, report.measurements.device_replay) == ("loader", None)
    assert "batch-on-cpu" in [finding.name for finding in report.findings]
    assert "needs its batch on the host" in str(report.notes)


def test_the_start_of_a_long_epoch_is_shared_among_its_steps(monkeypatch):
    simulation = Simulation(monkeypatch, load=0.005, step=0.005, length=2000, start=1.0)
    measured = fastpipe.diagnose(simulation.loader, simulation.step, seconds=10).measurements
    assert measured.restart == pytest.approx(1.0 / 2000, rel=0.01)


def test_steps_too_long_for_the_time_allowed_are_few(monkeypatch):
    simulation = Simulation(monkeypatch, load=30.0, step=5.0)
    lines = []
    report = fastpipe.diagnose(simulation.loader, simulation.step, seconds=1, log=lines.append)
    assert report.verdict == "loader"
    assert lines[:2] == [
        "fastpipe.diagnose, 0 s: loading the first batch",
        "fastpipe.diagnose, 30 s: taking the first step",
    ]
    assert lines[-1].endswith("profiling the step")
    assert simulation.now <= 5 * 30 + 8 * 5


@pytest.mark.parametrize(
    ("loader", "hint"),
    [([], "empty"), (DataLoader(range(3), 4, drop_last=True), "drop_last"), (iter([]), "once")],
)
def test_an_empty_loader_is_an_error(loader, hint):
    with pytest.raises(ValueError, match=f"no batch.*{hint}"):
        diagnose(loader, print)


def test_a_loader_of_one_batch_is_read_again_and_again():
    report = Training().diagnose(batches(1))
    assert report.measurements.real.steps >= 2
    assert report.measurements.batch_size == 4


class ReadOnce:
    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        yield from self.items


@pytest.mark.parametrize("once", [iter, ReadOnce])
def test_a_short_loader_that_can_be_read_only_once(once):
    report = Training().diagnose(once(batches(2)))
    assert (report.verdict, report.measurements.real) == ("unknown", None)
    assert "ran out" in report.reason
    assert "2 batches were used" in str(report.notes)
    assert report.measurements.trace.operations > 0


def test_a_generator_goes_on_from_where_the_report_says():
    generator = (torch.tensor([number]) for number in count())
    report = diagnose(generator, torch.sum)
    assert f"{int(next(generator)):,} batches were used" in str(report.notes)
    assert report.measurements.real.steps >= 2


def test_a_step_that_changes_its_batch_always_gets_a_whole_one(never_short_of_time):
    class Fresh:
        def __iter__(self):
            while True:
                ones = torch.ones(2)
                yield {"a": ones.clone(), "b": ones, "c": np.ones(2), "names": ["x", "y"]}

    def step(batch):
        assert batch.pop("a").add_(1).max() == 2
        for array in (batch["b"].numpy(), batch["c"]):
            array += 1
            assert array.max() == 2
        assert len(batch["names"]) == len(batch["b"])
        batch["names"].clear()

    report = diagnose(Fresh(), step)
    assert [larger.factor for larger in report.measurements.larger_batches] == [2, 4]
    assert not any("raised" in note for note in report.notes)


def test_a_larger_batch_that_is_skipped_is_noted(monkeypatch):
    monkeypatch.setattr(clock.Clock, "has_left", lambda *_: False)
    report = Training().diagnose(batches())
    assert "A batch of 8 was not tried, for lack of time. seconds=" in str(report.notes)
    assert "small-batch" in [finding.name for finding in report.findings]


def test_a_step_that_takes_only_its_own_batch_size(never_short_of_time):
    report = diagnose(batches(), lambda batch: batch[0].view(4, 8))
    assert report.measurements.larger_batches == []
    assert "On a batch of 8, the step raised RuntimeError" in str(report.notes)


@pytest.mark.parametrize("fail_at", [0, 5])
def test_a_steps_error_arrives_as_it_is_and_the_workers_end(fail_at):
    calls, error = count(), ArithmeticError("mine")
    children, threads = set(multiprocessing.active_children()), set(threading.enumerate())

    def step(batch):
        if next(calls) == fail_at:
            raise error

    with pytest.raises(ArithmeticError) as caught:
        diagnose(fastpipe.watch(DataLoader(range(99), 2, num_workers=1), log=None), step)
    assert caught.value is error
    assert set(multiprocessing.active_children()) <= children
    assert not [it for it in set(threading.enumerate()) - threads if "fastpipe" in it.name]


def test_a_loaders_error_arrives_as_it_is():
    def loader():
        yield from batches(3)
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        Training().diagnose(loader())


def test_a_loader_that_is_tied_to_its_thread(never_short_of_time):
    tried = threading.Event()

    class Tied:
        def __iter__(self):
            while threading.current_thread() is threading.main_thread():
                yield torch.ones(2)
            tried.set()
            raise RuntimeError("wrong thread")

    def step(batch):
        if any(thread.name == "fastpipe-diagnose" for thread in threading.enumerate()):
            tried.wait(30)

    report = diagnose(Tied(), step)
    assert report.measurements.contended is None
    assert "wrong thread" in str(report.notes)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_workers_that_restart_while_the_step_is_replayed(never_short_of_time):
    report = Training().diagnose(DataLoader(TensorDataset(*batches(1)[0]), 4, num_workers=1))
    assert report.measurements.contended.steps >= 2
    assert report.measurements.restart > 0
    assert report.notes == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": TensorDataset(torch.ones(3))}, TypeError, "iterable of batches"),
        ({"loader": None}, TypeError, "iterable of batches"),
        ({"step": 3}, TypeError, "step must be"),
        ({"model": [torch.nn.ReLU()]}, TypeError, "ModuleList"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"seconds": 0}, ValueError, "seconds"),
        ({"seconds": float("nan")}, ValueError, "seconds"),
        ({"seconds": "10"}, ValueError, "seconds"),
        ({"log": True}, TypeError, "log must"),
        ({"device": "gpu"}, ValueError, "not a device"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fastpipe.diagnose(**{"loader": batches(), "step": print, **arguments})


def test_the_setup_is_recorded_without_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    for name in ("AWS_SECRET_ACCESS_KEY", "TORCH_HUB_TOKEN", "CUDA_API_KEY"):
        monkeypatch.setenv(name, "made-up-secret")
    with torch.autograd.set_detect_anomaly(True):
        report = Training().diagnose(DataLoader(TensorDataset(*batches(1, 16)[0]), 4))
    report.save(tmp_path / "report.json")
    assert "made-up-secret" not in (tmp_path / "report.json").read_text(encoding="utf-8")
    assert fastpipe.Report.load(tmp_path / "report.json") == report
    setup = report.measurements.setup
    assert setup.environment["CUDA_LAUNCH_BLOCKING"] == "1"
    assert (setup.loader["batches"], setup.loader["samples"], setup.model["weights"]) == (
        4,
        16,
        106,
    )
    assert [(leaf.shape, leaf.dtype) for leaf in setup.batch] == [
        ([4, 8], "float32"),
        ([4, 2], "float32"),
    ]
    assert "anomaly-detection" in [finding.name for finding in report.findings]


def test_a_stalled_machine_is_left_out_and_a_stalled_loader_is_not():
    usual = [clock.Block(1.0 + i / 100, 10, 0.2) for i in range(7)]
    machine, loader = clock.Block(5.0, 10, 0.2), clock.Block(5.0, 10, 4.2)
    assert clock.without_stalls([*usual, machine, loader]) == [*usual, loader]
    assert clock.without_stalls([*usual[:2], machine]) == [*usual[:2], machine]


def test_workers_are_never_forked_while_a_step_runs(never_short_of_time):
    """The child would inherit the locks that the step holds, such as the random generator's."""
    starts = []

    class Short(list):
        def __iter__(self):
            starts.append(threading.current_thread())
            return super().__iter__()

    report = diagnose(Short(batches(2)), lambda batch: time.sleep(0.001))
    assert report.measurements.contended.steps >= 2
    assert set(starts) == {threading.current_thread()}


def test_a_batch_that_grows_only_in_part_is_not_timed_as_larger(never_short_of_time):
    time_first = [{"tokens": torch.ones(50, 4), "ids": torch.arange(4)}]
    report = diagnose(DataLoader(range(8), 4, collate_fn=lambda _: time_first[0]), len)
    assert (report.measurements.batch_size, report.measurements.larger_batches) == (4, [])


def test_a_batch_that_lists_its_samples_has_the_loaders_size():
    loader = DataLoader([torch.ones(3, 5, 5)] * 8, 2, collate_fn=list)
    measured = diagnose(loader, len).measurements
    assert (measured.batch_size, measured.larger_batches) == (2, [])
    assert measured.setup.loader["collate_fn"] == "list"


def test_a_plain_batch_sampler_is_looked_through():
    loader = DataLoader(range(8), batch_sampler=BatchSampler(RandomSampler(range(8)), 2, False))
    settings = diagnose(loader, len).measurements.setup.loader
    assert (settings["sampler"], settings["batch_size"]) == ("RandomSampler", 2)


def test_a_full_device_is_not_blamed_on_the_step(monkeypatch):
    def full(batch, device):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(clock.Clock, "synchronize", lambda _: None)
    monkeypatch.setattr(experiments, "move_blocking", full)
    report = diagnose(batches(), len, device="meta")
    assert "out of memory" in str(report.notes)
    assert "batch-on-cpu" not in [finding.name for finding in report.findings]


def test_reading_a_host_batch_is_no_synchronisation(monkeypatch):
    monkeypatch.setattr(clock.Clock, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "equal", lambda *_: True)  # meta tensors have no values
    report = diagnose(batches(), lambda batch: repr(batch[1]), device="meta")
    assert report.measurements.device_replay
    assert report.measurements.synchronisations == []
