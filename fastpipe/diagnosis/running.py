"""`diagnose`: runs the experiments, and leaves everything as it found it."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import nn

from fastpipe.batches.tensors import tensors_in
from fastpipe.device import DeviceLike, resolve_device
from fastpipe.device.choice import accelerator
from fastpipe.device.memory import free_memory
from fastpipe.diagnosis.measure import environment, lightning
from fastpipe.diagnosis.measure.batch_stream import BatchStream
from fastpipe.diagnosis.measure.clock import Clock
from fastpipe.diagnosis.measure.experiments import Experiments
from fastpipe.diagnosis.measure.loaders import LoaderFacts, inspect_loader, left_as_found
from fastpipe.diagnosis.measure.replay import Step, batch_size_of, describe
from fastpipe.diagnosis.measure.snapshot import restoring
from fastpipe.diagnosis.measure.step_details import add_step_details
from fastpipe.diagnosis.report.result import Report, report_on
from fastpipe.support.wording import Log, check_log, to_stderr


def diagnose(
    loader: Iterable[Any],
    step: Step,
    *,
    model: nn.Module | None = None,
    optimizer: Any = None,
    device: DeviceLike = None,
    seconds: float = 10.0,
    distributed: bool = True,
    log: Log | None = to_stderr,
) -> Report:
    """Find out what a training loop spends its time on, and what to change.

    Args:
        loader: any iterable of batches.
        step: trains on one batch, its copy to the device included. Or a LightningModule.
        model: timed module by module, and put back as it was.
        optimizer: put back as it was. A list may hold several, with schedulers and scalers.
        device: where the step computes. None finds out from the model, the batch or the step.
        seconds: about how long to measure, counted from the end of the first step.
        distributed: with `torch.distributed`, every rank must make this call. False is for a
            rank that calls alone, with a step and a loader that involve no other.
        log: takes each line of progress. None is silent.
    """
    stateful = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    stateful = [owner for owner in stateful if owner is not None]
    _check_arguments(step, model, stateful, seconds, log)
    chosen = None if device is None else resolve_device(device)
    facts = inspect_loader(loader)
    notes = []
    with ExitStack() as stack:
        stack.enter_context(left_as_found(loader, facts))
        module: Any = step if lightning.is_lightning_module(step) else None
        if module is not None:
            chosen, model = chosen or resolve_device(), module if model is None else model
            stack.enter_context(lightning.on_device(module, chosen))
            given = [owner for owner in stateful if isinstance(owner, torch.optim.Optimizer)]
            first = given[0] if given else lightning.configured_optimizer(module)
            stateful.append(first)
            step = lightning.training_step(module, first, chosen)
            notes.append(
                "The module ran without a Trainer: no callbacks, logging or mixed precision."
            )
        stack.enter_context(restoring(model, stateful, facts.source))
        stream = stack.enter_context(closing(BatchStream(loader, one_pass=facts.one_pass)))
        notes += _unrestored(model, stateful)
        clock = Clock(float(seconds), distributed=distributed, log=log)
        return _run(stream, facts, step, model, chosen, clock, notes)


def _run(
    stream: BatchStream,
    facts: LoaderFacts,
    step: Step,
    model: nn.Module | None,
    device: torch.device | None,
    clock: Clock,
    notes: list[str],
) -> Report:
    clock.device = device or _device_in_use(model, None)  # for the ranks' first all-reduce
    experiments = Experiments(stream, facts, step, clock)
    first = experiments.on_host.batches[0]
    clock.say("taking the first step")
    experiments.replay.run(1)  # may compile, or initialise the device
    clock.device = device = device or _device_in_use(model, first)
    clock.restart()
    measured = experiments.run()
    notes += experiments.notes
    if stream.one_pass:
        notes.append(f"The loader can be read only once, and {stream.taken:,} batches were used.")
    measured = replace(
        measured,
        batch_size=batch_size_of(first, facts.settings.get("batch_size")),
        free_memory=free_memory(device),
        other_gpu_processes=environment.other_gpu_processes(device),
        setup=environment.describe_setup(describe(first), facts.settings, model, device),
    )
    meter = environment.CpuMeter()  # only now, so that the loader's workers do not count
    measured = add_step_details(measured, experiments, step, model, clock, notes)
    threads = torch.get_num_threads() if measured.on_cpu else 1
    measured = replace(measured, crowded=meter.is_crowded(threads))
    if not measured.on_cpu:
        notes.append("The thresholds behind this verdict have not been calibrated on a GPU.")
    return report_on(measured, notes)


def _check_arguments(step: Any, model: Any, stateful: list[Any], seconds: Any, log: Any) -> None:
    check_log(log)
    if not callable(step):
        raise TypeError(
            f"step must be a function that trains on one batch; got {type(step).__name__}"
        )
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module; got {type(model).__name__}. "
            "For several, pass nn.ModuleList([...])."
        )
    for owner in stateful:
        if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
            raise TypeError(
                "optimizer must be an optimiser, or a list of optimisers, schedulers and "
                f"scalers; got {type(owner).__name__}"
            )
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not is_number or not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds must be a number above 0; got {seconds!r}")


def _unrestored(model: nn.Module | None, stateful: list[Any]) -> list[str]:
    missing = [
        name for name, absent in (("model", model is None), ("optimizer", not stateful)) if absent
    ]
    if not missing:
        return []
    return [
        f"Real steps were taken, and their effect on any {' or '.join(missing)} remains. To have "
        f"it undone, pass {' and '.join(name + '=' for name in missing)}."
    ]


def _device_in_use(model: nn.Module | None, batch: Any) -> torch.device:
    weights = [] if model is None else list(model.parameters())
    for tensor in (*weights, *tensors_in(batch)):
        if tensor.device.type != "cpu":
            return tensor.device
    if not weights:
        if torch.cuda.is_initialized():
            used = [i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i)]
            current = torch.cuda.current_device()
            if used:
                return torch.device("cuda", current if current in used else used[0])
        elif accelerator() == "mps" and torch.mps.current_allocated_memory():
            return resolve_device("mps")
    return torch.device("cpu")
