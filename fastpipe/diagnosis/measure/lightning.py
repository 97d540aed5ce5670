"""Runs a LightningModule's training step without a Trainer. Lightning is never imported."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import nn

from fastpipe.diagnosis.measure.replay import Step

_OWN_STEP = "Pass a function of the batch that trains for one step, with model= and optimizer=."


def is_lightning_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and hasattr(value, "automatic_optimization")


def configured_optimizer(module: Any) -> torch.optim.Optimizer:
    try:
        configured = module.configure_optimizers()
    except (RuntimeError, AttributeError) as error:
        raise ValueError(
            f"configure_optimizers() failed without a Trainer ({error}). Make the optimiser "
            "yourself, and pass it as optimizer=."
        ) from error
    while isinstance(configured, Sequence | Mapping) and configured:
        configured = configured["optimizer"] if isinstance(configured, Mapping) else configured[0]
    if not isinstance(configured, torch.optim.Optimizer):
        raise ValueError(f"configure_optimizers() gave no optimiser. {_OWN_STEP}")
    return configured


@contextmanager
def on_device(module: Any, device: torch.device) -> Iterator[None]:
    """Move the module to the device, as a Trainer would, and silence its `log` calls."""
    if not module.automatic_optimization:
        raise ValueError(f"This module optimises manually, which needs a Trainer. {_OWN_STEP}")
    home = module.device
    silenced = [name for name in ("log", "log_dict") if name not in vars(module)]
    vars(module).update(dict.fromkeys(silenced, lambda *_, **__: None))
    try:
        module.to(device)
        yield
    finally:
        module.to(home)
        for name in silenced:
            del vars(module)[name]


def training_step(module: Any, optimizer: torch.optim.Optimizer, device: torch.device) -> Step:
    numbers = count()
    takes_number = len(inspect.signature(module.training_step).parameters) > 1

    def step(batch: Any) -> None:
        batch = module.on_before_batch_transfer(batch, 0)
        batch = module.transfer_batch_to_device(batch, device, 0)
        batch = module.on_after_batch_transfer(batch, 0)
        arguments = (batch, next(numbers)) if takes_number else (batch,)

        def closure() -> Any:
            output = module.training_step(*arguments)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            optimizer.zero_grad()
            if loss is not None:
                loss.backward()
            return loss

        # Only LBFGS needs the closure. In any other optimiser's step it would skew the profile.
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()

    return step
