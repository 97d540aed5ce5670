"""Forward and backward time per module.

Module backward hooks forbid in-place operations on a module's output. So each autograd node is
timed instead, and charged to the modules that were running when it was made.
"""

import threading
from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from fastpipe.batches.tensors import tensors_in
from fastpipe.diagnosis.measure.clock import Clock
from fastpipe.diagnosis.measure.measurements import ModuleTime
from fastpipe.diagnosis.measure.replay import Step

_MOST_MODULES = 500
_Span = tuple[tuple[str, ...], Any, Any]  # the modules to charge, a start and an end


def time_modules(
    model: nn.Module, step: Step, batches: list[Any], clock: Clock
) -> list[ModuleTime]:
    """The modules that ran, in the model's order."""
    modules = _by_name(model)
    timer = _Timer(clock)
    # An EMA teacher has no gradients either, but is not frozen: its weights change.
    weights = {weight: _checksum(weight) for weight in model.parameters()}
    handles = []
    try:
        for name, module in modules.items():
            enter, leave = partial(timer.enter, name), partial(timer.leave, name)
            handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            handles.append(module.register_forward_hook(leave, always_call=True))
        for batch in batches:
            step(batch)
            timer.forget_graph()
    finally:
        timer.forget_graph()
        for handle in handles:
            handle.remove()
    clock.synchronize()
    forward, backward = timer.totals(timer.forward), timer.totals(timer.backward)
    changed = {
        weight
        for weight, before in weights.items()
        # While gradients accumulate, only they show that a weight is trained.
        if _checksum(weight) != before or (weight.requires_grad and weight.grad is not None)
    }
    slowest = set(sorted(forward, key=lambda name: -forward[name] - backward[name])[:_MOST_MODULES])
    trains = any(backward.values())
    times = []
    for name, module in modules.items():
        if name in slowest:
            own = list(module.parameters())
            idle = bool(own) and trains and not backward[name]
            times.append(
                ModuleTime(
                    name or "model",
                    type(module).__name__,
                    sum(weight.numel() for weight in own),
                    forward[name] / len(batches),
                    backward[name] / len(batches),
                    frozen=idle and changed.isdisjoint(own),
                    is_first=name not in timer.after_training,
                    is_root=not name,
                )
            )
    return times


def _by_name(model: nn.Module) -> dict[str, nn.Module]:
    return {
        _plain_name(name): module
        for name, module in _unwrapped(model).named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # they take no hooks
    }


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without DDP's and the compiler's wrappers, so that modules keep their names."""
    model = getattr(model, "_orig_mod", model)
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return model.get_submodule("module") if parallel else model


def _plain_name(name: str) -> str:
    """The same name whether or not the model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _checksum(weight: torch.Tensor) -> float:
    return float(weight.detach().reshape(-1)[:1024].cpu().real.double().sum())


class _Timer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._thread = threading.get_ident()
        self._running: list[tuple[str, Any]] = []
        self._bookkeeping = 0.0  # seconds spent in these hooks, which no module is charged
        self._nodes: set[Any] = set()
        self._handles: list[Any] = []
        self.after_training: set[str] = set()  # the modules whose inputs carry gradients
        self.forward: list[_Span] = []
        self.backward: list[_Span] = []

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self._claim((args, kwargs))
            if any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
                self.after_training.add(name)
            self._running.append((name, self._now()))

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread and self._running:
            self.forward.append(((name,), self._running[-1][1], self._now()))
            self._claim(output)
            self._running.pop()

    def forget_graph(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._nodes.clear()

    def totals(self, spans: list[_Span]) -> defaultdict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for names, start, end in spans:
            seconds = end - start if isinstance(start, float) else start.elapsed_time(end) / 1000
            for name in names:
                totals[name] += max(0.0, seconds)
        return totals

    def _claim(self, values: Any) -> None:
        """Charge the autograd nodes behind `values` to the running modules, if they are new."""
        began = perf_counter()
        owners = tuple({name for name, _ in self._running})
        pending = [tensor.grad_fn for tensor in tensors_in(values)]
        while pending:
            node = pending.pop()
            if node is None or node in self._nodes or not node.next_functions:
                continue
            self._nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if owners:
                self._time_node(node, owners)
        self._bookkeeping += perf_counter() - began

    def _time_node(self, node: Any, owners: tuple[str, ...]) -> None:
        starts: list[Any] = []
        self._handles += [
            node.register_prehook(lambda _: starts.append(self._now())),
            node.register_hook(
                lambda _, __: self.backward.append((owners, starts.pop(), self._now()))
            ),
        ]

    def _now(self) -> Any:
        if self._clock.device.type != "cuda":
            self._clock.synchronize()
            return perf_counter() - self._bookkeeping
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._clock.device))
        return event
