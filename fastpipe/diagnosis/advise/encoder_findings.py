"""Advice on the modules that come first in a model, whose outputs could be stored."""

from collections.abc import Iterator

from fastpipe.diagnosis.advise.finding import WORTHWHILE, Finding
from fastpipe.diagnosis.advise.verdict import gain_from_step
from fastpipe.diagnosis.measure.measurements import Measurements, ModuleTime, outermost
from fastpipe.support.wording import duration, times

# Shares of the model's time.
_NOTABLE_ENCODER = 0.05
_COSTLY_ENCODERS = 0.4


def encoder_findings(measured: Measurements) -> Iterator[Finding]:
    whole = sum(map(_seconds, outermost(measured.modules)))
    # Hooks slow the modules, so their times may add up to more than the step's.
    scale = min(1.0, measured.step.seconds / whole) if whole else 1.0
    frozen = outermost(module for module in measured.modules if module.frozen)
    yield from _frozen(measured, frozen, scale)
    yield from _trained(measured, whole, scale)


def _seconds(module: ModuleTime) -> float:
    return module.forward + module.backward


def _frozen(measured: Measurements, frozen: list[ModuleTime], scale: float) -> Iterator[Finding]:
    gain = gain_from_step(measured, scale * sum(module.forward for module in frozen))
    if gain < WORTHWHILE:
        return
    names = ", ".join(module.name for module in frozen)
    title = f"{names} {'is frozen, yet runs' if len(frozen) == 1 else 'are frozen, yet run'}"
    yield Finding(
        "frozen-module",
        f"{title} in every step",
        f"That takes {duration(sum(module.forward for module in frozen))}. The output can be "
        "stored once instead: write encode(batch), which returns the batch with that output, made "
        "in eval() mode, in place of the input. This rules out random augmentation of that input, "
        "in the dataset or in the step, since one draw of it would be kept for ever.",
        "# without random augmentation:\n"
        'features = fastpipe.to_zarr(dataset, "features.zarr", transform=encode, device=device)\n'
        "loader = fastpipe.ChunkLoader(features, ...)",
        gain,
    )


def _trained(measured: Measurements, whole: float, scale: float) -> Iterator[Finding]:
    modules = measured.modules
    learners = [it for it in modules if it.parameters and it.backward]
    encoders = outermost(
        module
        for module in learners
        if module.is_first
        and _seconds(module) >= _NOTABLE_ENCODER * whole
        and any(other.is_inside(module) for other in modules)  # it is more than one layer
        and any(_comes_after(other, module) for other in learners)
    )
    seconds = sum(map(_seconds, encoders))
    if not encoders or seconds < _COSTLY_ENCODERS * whole:
        return
    if (stored_gain := gain_from_step(measured, scale * seconds)) < WORTHWHILE:
        return
    yield Finding(
        "costly-encoder",
        f"{seconds / whole:.0%} of the model's time goes to "
        + ", ".join(f"{module.name} ({module.kind})" for module in encoders),
        "If it is pretrained, try freezing it, before you make the optimiser. "
        "That changes what the model learns, so compare the results. Without random "
        "augmentation, its features can then be computed once and cached with fastpipe.to_zarr, "
        f"for at best {times(stored_gain)}.",
        "encoder.requires_grad_(False)",
        gain_from_step(measured, scale * sum(module.backward for module in encoders)),
    )


def _comes_after(other: ModuleTime, module: ModuleTime) -> bool:
    """Whether `other` would still be trained if `module` were frozen."""
    return not (other.is_first or other.is_inside(module))
