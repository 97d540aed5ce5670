"""Puts back what training steps change.

Everything is restored in place. Optimisers, DDP's buckets and CUDA graphs hold on to particular
tensors, which `load_state_dict` would replace.
"""

import copy
import gc
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from fastpipe.loaders.generators import Generators

_CONTAINERS = (dict, list, tuple, set, deque)
_TRAINERS = (Optimizer, LRScheduler, GradScaler)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STATEFUL = (torch.Tensor, *_CONTAINERS, *_TRAINERS, *_GENERATORS)


@contextmanager
def restoring(model: nn.Module | None, stateful: Sequence[Any], loader: Any) -> Iterator[None]:
    """On leaving, the model, the optimisers and the random generators are as they were."""
    with ExitStack() as stack:
        saver = _Saver(stack)
        saver.generators(loader)
        for owner in stateful if model is None else (model, *stateful):
            saver.state_of(owner)
        if stateful:
            saver.schedulers_and_scalers()
        yield


class _Saver:
    """Saves values, and registers on `stack` the calls that restore them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._later: Callable[..., object] = stack.callback
        self._seen: dict[int, Any] = {}  # by id; the reference keeps that id from being reused

    def generators(self, loader: Any) -> None:
        names = "generator", "sampler", "batch_sampler", "dataset"
        owners = [getattr(loader, name, None) for name in names]
        self._stack.enter_context(Generators([loader, *owners]).put_back())  # global ones too
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                self._later(backend.set_rng_state_all, backend.get_rng_state_all())
        if torch.backends.mps.is_available():
            self._later(torch.mps.set_rng_state, torch.mps.get_rng_state())

    def state_of(self, owner: Any) -> None:
        if isinstance(owner, nn.Module):
            for module in owner.modules():
                self._module(module)
        elif isinstance(owner, _TRAINERS):
            self._value(owner)
        else:
            self._later(owner.load_state_dict, copy.deepcopy(owner.state_dict()))

    def schedulers_and_scalers(self) -> None:
        """Found through the garbage collector, since an optimiser has no link to them."""
        for found in gc.get_referrers(*_family(LRScheduler), *_family(GradScaler)):
            if issubclass(type(found), GradScaler) or (
                issubclass(type(found), LRScheduler)
                and id(getattr(found, "optimizer", None)) in self._seen
            ):
                self._value(found)

    def _module(self, module: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise ValueError(
                f"{type(module).__name__} has no weights yet, so they could not be put back. Run "
                "the model on one batch before diagnosing it."
            )
        self._later(setattr, module, "training", module.training)
        # DDP's own attributes describe its gradient buckets, and must stay up to date.
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            self._value(vars(module))
        if isinstance(module, torch.jit.ScriptModule):  # it keeps its tensors outside `vars`
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    self._later(table.__setitem__, name, tensor)
                    self._value(tensor)

    def _value(self, value: Any) -> None:
        if not isinstance(value, _STATEFUL) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inside: Any = ()
        if isinstance(value, torch.Tensor):
            self._tensor(value)
        elif isinstance(value, _GENERATORS):
            self._stack.enter_context(Generators(value).put_back())
        elif isinstance(value, Optimizer):  # a wrapper may give these two as properties
            inside = vars(value), value.param_groups, value.state
        elif isinstance(value, _TRAINERS):
            inside = (vars(value),)
        elif isinstance(value, dict):
            self._later(_refill_dict, value, dict(value))
            inside = value.values()
        elif isinstance(value, tuple):
            inside = value
        else:
            inside = list(value)
            self._later(_refill, value, inside)
        for item in inside:
            self._value(item)
        if isinstance(value, OneCycleLR):  # it raises at its end, which quick replays may reach
            value.total_steps = value._schedule_phases[-1]["end_step"] = sys.maxsize

    def _tensor(self, tensor: torch.Tensor) -> None:
        # Kept on the host, since the step may need all of the device's memory.
        self._later(_put_back, tensor, tensor.detach().to("cpu", copy=True))
        if tensor.is_leaf:
            self._later(tensor.requires_grad_, tensor.requires_grad)
            self._gradient(tensor, tensor.grad)

    def _gradient(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """A gradient from a CUDA graph raises on any access once the graph has run again."""
        saved = None
        if gradient is not None:
            with suppress(RuntimeError):  # it is stale already, so training has no use for it
                saved = gradient.detach().to("cpu", copy=True)
        self._later(_put_gradient_back, weight, gradient, saved)


def _family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(member for child in children for member in _family(child))]


def _refill_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    # Not `clear` and `update`, since another thread may be using a module's attributes.
    for key in container.keys() - saved.keys():
        del container[key]
    for key, value in saved.items():
        if key not in container or container[key] is not value:
            container[key] = value


def _refill(container: Any, saved: list[Any]) -> None:
    if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _put_gradient_back(
    weight: torch.Tensor, gradient: torch.Tensor | None, saved: torch.Tensor | None
) -> None:
    if gradient is None or saved is None:
        weight.grad = None
        return
    try:
        _put_back(gradient, saved)
    except RuntimeError:
        gradient = saved.to(weight.device)
    weight.grad = gradient


def _put_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        tensor.data = saved.to(tensor.device)
    elif tensor.layout is not torch.strided or not torch.equal(tensor.detach().cpu(), saved):
        tensor.detach().copy_(saved)  # an unchanged one may be read-only, as expanded tensors are
