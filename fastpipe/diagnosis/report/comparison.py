"""The differences between two reports, largest first."""

import math
from dataclasses import dataclass
from typing import TypeGuard

from fastpipe.diagnosis.measure.measurements import Measurements, ModuleTime, Setting, Timing
from fastpipe.diagnosis.report.outline import EXPERIMENTS, FigureTable, flat_settings
from fastpipe.diagnosis.report.result import Report
from fastpipe.diagnosis.report.text import table_lines
from fastpipe.support.wording import duration, printable, times

_ABSENT = "-"
_SMALLEST_SHARE = 0.02  # of the slower loop's step; a smaller difference is left out
_MODULE_NOISE = 0.25  # modules are timed over a few steps only
_MOST_MODULES = 15


@dataclass(frozen=True)
class _Row:
    size: float
    cells: list[str]


def compare(a: Report, b: Report, names: tuple[str, str] = ("a", "b")) -> str:
    first, second = a.measurements, b.measurements
    smallest = _SMALLEST_SHARE * max(_loop(first).seconds, _loop(second).seconds)
    lines = [
        f"{label}: {printable(name)}, verdict {printable(report.verdict)}, "
        f"{duration(_loop(report.measurements).seconds)} a step"
        for label, name, report in zip("ab", names, (a, b), strict=True)
    ]
    lines += _headlines(first, second)
    sections = [
        ("Timings, per step", _ranked(_timings(a, b, smallest)), 1),
        ("Modules, forward and backward", _ranked(_modules(first, second, smallest)), 1),
        ("Settings", _ranked(_settings(first, second)), 3),
    ]
    for title, rows, left in sections:
        shown = rows[:_MOST_MODULES] if title.startswith("Modules") else rows
        if shown:
            lines += [
                "",
                *table_lines(FigureTable(title, ["", "a", "b", "b against a"], shown), left),
            ]
        if len(shown) < len(rows):
            lines.append(f"  and {len(rows) - len(shown)} smaller differences")
    if not any(rows for _, rows, _ in sections):
        lines += ["", "No difference is larger than the noise."]
    return "\n".join(lines)


def _loop(measured: Measurements) -> Timing:
    return measured.real or measured.step


def _ranked(rows: list[_Row]) -> list[list[str]]:
    return [row.cells for row in sorted(rows, key=lambda row: -row.size)]


def _headlines(a: Measurements, b: Measurements) -> list[str]:
    """The time for a sample and for an epoch, which the time for a step does not show."""
    lines = []
    seconds = _loop(a).seconds, _loop(b).seconds
    if a.batch_size and b.batch_size and a.batch_size != b.batch_size:
        each = seconds[0] / a.batch_size, seconds[1] / b.batch_size
        lines.append(f"A sample takes {duration(each[0])} in a and {duration(each[1])} in b.")
    lengths = a.setup.loader.get("batches"), b.setup.loader.get("batches")
    if isinstance(lengths[0], int) and isinstance(lengths[1], int):
        epochs = duration(lengths[0] * seconds[0]), duration(lengths[1] * seconds[1])
        lines.append(f"An epoch takes {epochs[0]} in a and {epochs[1]} in b.")
    return lines


def _change(a: float, b: float, more: str = "slower", less: str = "faster") -> str:
    if min(a, b) <= 0:
        return ""
    ratio = max(a, b) / min(a, b)
    return f"{times(ratio) if ratio < 10 else f'{ratio:,.0f}x'} {more if b > a else less}"


def _timings(a: Report, b: Report, smallest: float) -> list[_Row]:
    pairs = [
        (label, getattr(a.measurements, name), getattr(b.measurements, name))
        for name, label in EXPERIMENTS.items()
    ]
    nothing = Timing(0.0)
    pairs += [
        (f"part: {name}", a.parts.get(name, nothing), b.parts.get(name, nothing))
        for name in a.parts | b.parts
    ]
    rows = []
    for label, one, other in pairs:
        size = abs(one.seconds - other.seconds) if one and other else 0.0
        if size > smallest and size > math.hypot(one.noise, other.noise):
            cells = [duration(one.seconds), duration(other.seconds)]
            rows.append(_Row(size, [label, *cells, _change(one.seconds, other.seconds)]))
    return rows


def _modules(a: Measurements, b: Measurements, smallest: float) -> list[_Row]:
    if not a.modules or not b.modules:
        return []
    first, second = ({module.name: module for module in side.modules} for side in (a, b))
    rows = []
    for name in first | second:
        one, other = first.get(name), second.get(name)
        costs = [module.forward + module.backward if module else 0.0 for module in (one, other)]
        size = abs(costs[0] - costs[1])
        reshaped = one and other and (one.kind, one.parameters) != (other.kind, other.parameters)
        if reshaped or size > max(smallest, _MODULE_NOISE * min(costs)):
            cells = [_describe(one, costs[0]), _describe(other, costs[1])]
            rows.append(_Row(size, [name, *cells, _change(costs[0], costs[1])]))
    return rows


def _describe(module: ModuleTime | None, seconds: float) -> str:
    if module is None:
        return _ABSENT
    return f"{module.kind}, {module.parameters:,} weights, {duration(seconds)}"


def _all_settings(measured: Measurements) -> dict[str, Setting]:
    settings: dict[str, Setting] = {"device": measured.device}
    if measured.trace:
        settings["step.operations"] = round(measured.trace.operations)
        settings["step.compiled"] = measured.trace.compiled
        settings["step.optimizer"] = measured.trace.optimizer
        settings["step.optimizer_fused"] = measured.trace.optimizer_fused
    settings["step.synchronisations"] = round(sum(s.per_step for s in measured.synchronisations))
    return settings | flat_settings(measured.setup)


def _settings(a: Measurements, b: Measurements) -> list[_Row]:
    """Numbers and tensors are ranked by their ratio. Any other change ranks as a ratio of 2."""
    first, second = _all_settings(a), _all_settings(b)
    sizes = [{leaf.name: leaf.bytes for leaf in side.setup.batch} for side in (a, b)]
    rows = []
    for name in first | second:
        values = first.get(name, _ABSENT), second.get(name, _ABSENT)
        # A library that only one side had imported says little.
        if values[0] == values[1] or (name.startswith("versions.") and _ABSENT in values):
            continue
        one, other = (side.get(name, value) for side, value in zip(sizes, values, strict=True))
        size, change = 2.0, ""
        if _is_amount(one) and _is_amount(other) and one != other:
            size, change = max(one / other, other / one), _change(one, other, "more", "less")
        rows.append(_Row(size, [name, str(values[0]), str(values[1]), change]))
    return rows


def _is_amount(value: Setting) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0
