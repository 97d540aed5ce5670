"""A report's words and tables, which text.py and page.py each lay out."""

from dataclasses import dataclass

from fastpipe.diagnosis.advise.finding import Finding
from fastpipe.diagnosis.advise.verdict import Part
from fastpipe.diagnosis.measure.measurements import Measurements, Setting, Setup
from fastpipe.support.wording import duration, rate, times

_MOST_MODULES = 12
_PLAIN_NAMES = {
    "loader": "loading the data",
    "copy": "copying it to the GPU",
    "launch": "starting operations",
    "compute": "the model's arithmetic",
    "other": "the rest of the step",
}
EXPERIMENTS = {
    "real": "the real loop",
    "host_replay": "the step, with no loading",
    "device_replay": "the step, with no copy either",
    "loader_alone": "the loader alone",
    "contended": "the step, beside a busy loader",
}


@dataclass(frozen=True)
class FigureTable:
    title: str
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Outline:
    headline: str
    reason: str
    summary: str
    parts: list[Part]
    breakdown: FigureTable  # a row for each part
    findings: list[tuple[str, Finding]]  # each with its gain in words
    tables: list[FigureTable]
    notes: list[str]
    setup: FigureTable


def outline(
    verdict: str,
    reason: str,
    parts: dict[str, Part],
    findings: list[Finding],
    notes: list[str],
    measured: Measurements,
) -> Outline:
    breakdown = FigureTable(
        "Where the time goes",
        ["part", "share", "per step", "+/-", "speed-up if free"],
        [
            [
                _in_plain_words(p.name),
                f"{p.share:.0%}",
                duration(p.seconds),
                duration(p.noise),
                times(p.gain),
            ]
            for p in parts.values()
        ],
    )
    advice = [(_gain_in_words(finding.gain), finding) for finding in findings]
    tables = [table for table in (_experiments(measured), _modules(measured)) if table.rows]
    settings = [[name, str(value)] for name, value in flat_settings(measured.setup).items()]
    return Outline(
        _headline(verdict),
        reason,
        _summary(measured),
        list(parts.values()),
        breakdown,
        advice,
        tables,
        notes,
        FigureTable("Setup", ["setting", "value"], settings),
    )


def flat_settings(setup: Setup) -> dict[str, Setting]:
    """The whole setup under dotted names."""
    settings: dict[str, Setting] = {}
    for leaf in setup.batch:
        pinned = ", pinned" if leaf.pinned else ""
        settings[leaf.name] = f"{leaf.dtype}{leaf.shape} on {leaf.device}{pinned}"
    for group in ("loader", "model", "machine", "versions", "flags", "environment"):
        settings |= {f"{group}.{name}": value for name, value in getattr(setup, group).items()}
    return settings


def _gain_in_words(gain: float | None) -> str:
    if gain is None:
        return "gain not measured"
    return f"at best {times(gain)}"


def _in_plain_words(part: str) -> str:
    return f"{_PLAIN_NAMES[part]} ({part})" if part in _PLAIN_NAMES else part


def _headline(verdict: str) -> str:
    plain = _PLAIN_NAMES.get(verdict)
    found = f"The most time goes to {plain}" if plain else "No single cause stands out"
    return f"{found} (verdict: {verdict})"


def _summary(measured: Measurements) -> str:
    timing = measured.real or measured.step
    what = "A step" if measured.real else "Without loading, a step"
    if measured.batch_size:
        what += f" on a batch of {measured.batch_size}"
    facts = [f"{what} takes {duration(timing.seconds)} on {measured.device}"]
    if measured.batch_size and timing.seconds:
        facts.append(f"{rate(measured.batch_size / timing.seconds)} samples a second")
    if measured.trace:
        facts.append(f"{measured.trace.operations:,.0f} operations a step")
    return ", ".join(facts) + "."


def _experiments(measured: Measurements) -> FigureTable:
    timings = [(label, getattr(measured, name)) for name, label in EXPERIMENTS.items()]
    timings += [
        (f"the step, on {it.factor} times the batch", it.timing) for it in measured.larger_batches
    ]
    rows = [
        [label, duration(timing.seconds), duration(timing.noise), f"{timing.steps:,}"]
        for label, timing in timings
        if timing
    ]
    return FigureTable("Experiments", ["experiment", "per step", "+/-", "steps"], rows)


def _modules(measured: Measurements) -> FigureTable:
    by_cost = sorted(measured.modules, key=lambda module: -module.forward - module.backward)
    shown = set(by_cost[:_MOST_MODULES])
    rows = [
        [f"{module.name} ({module.kind})", duration(module.forward), duration(module.backward)]
        for module in measured.modules
        if module in shown
    ]
    return FigureTable(
        "Slowest modules, children included", ["module", "forward", "backward"], rows
    )
