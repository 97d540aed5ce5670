"""Puts back what training steps change.

Everything is restored in place. Optimisers, DDP's buckets and CUDA graphs hold on to particular
tensors, which `load_state_dict` would replace.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

_SCALARS = (bool, int, float)


@contextmanager
def restoring(model: nn.Module | None, holders: Sequence[Any], loader: Any) -> Iterator[None]:
    """On leaving, the model, the holders of state and the random generators are as they were."""
    with ExitStack() as stack:
        saver = _Saver(stack.callback)
        saver.generators(loader)
        for module in model.modules() if model is not None else ():
            saver.module(module)
        for holder in holders:
            saver.holder(holder)
        yield


class _Saver:
    def __init__(self, later: Callable[..., object]) -> None:
        self._later = later
        self._seen: set[int] = set()

    def generators(self, loader: Any) -> None:
        self._later(random.setstate, random.getstate())
        self._later(np.random.set_state, np.random.get_state())
        self._later(torch.set_rng_state, torch.get_rng_state())
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                self._later(backend.set_rng_state_all, backend.get_rng_state_all())
        if torch.backends.mps.is_available():
            self._later(torch.mps.set_rng_state, torch.mps.get_rng_state())
        sampler = getattr(loader, "sampler", None)
        batched = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        for owner in (loader, sampler, batched, getattr(loader, "dataset", None)):
            for value in getattr(owner, "__dict__", {}).values():
                self._generator(value)

    def module(self, module: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise ValueError(
                f"{type(module).__name__} has no weights yet, so they could not be put back. Run "
                "the model on one batch before diagnosing it."
            )
        if not isinstance(module, nn.parallel.DistributedDataParallel):  # it tracks its buckets
            self._attributes(module)
        else:
            self._later(setattr, module, "training", module.training)
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                self._later(table.__setitem__, name, tensor)  # `self.count = self.count + 1`
                self._value(tensor)

    def holder(self, holder: Any) -> None:
        if isinstance(holder, torch.optim.Optimizer):
            self._attributes(holder)
            self._value(holder.param_groups)
            self._value(holder.state)
        else:  # a scheduler or a gradient scaler
            self._later(holder.load_state_dict, copy.deepcopy(holder.state_dict()))

    def _attributes(self, owner: Any) -> None:
        for name, value in vars(owner).items():
            if type(value) in _SCALARS or isinstance(value, torch.Tensor):
                self._later(vars(owner).__setitem__, name, value)
                self._value(value)
            self._generator(value)

    def _generator(self, value: Any) -> None:
        if isinstance(value, torch.Generator):
            self._later(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            self._later(setattr, value.bit_generator, "state", value.bit_generator.state)

    def _value(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor | dict | list) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._tensor(value)
            return
        self._later(_refill, value, value.copy())
        for item in value.values() if isinstance(value, dict) else value:
            self._value(item)

    def _tensor(self, tensor: torch.Tensor) -> None:
        # Kept on the host, since the step may need all of the device's memory.
        self._later(_put_back, tensor, tensor.detach().to("cpu", copy=True))
        if tensor.is_leaf:
            self._later(tensor.requires_grad_, tensor.requires_grad)
            self._later(setattr, tensor, "grad", tensor.grad)
            self._value(tensor.grad)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(saved)


def _put_back(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
        tensor.data = saved.to(tensor.device)
    elif tensor.layout is not torch.strided or not torch.equal(tensor.detach().cpu(), saved):
        tensor.detach().copy_(saved)  # an unchanged one may be read-only, as expanded tensors are
