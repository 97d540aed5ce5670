"""What a report says, once, for the terminal and the page to lay out."""

from dataclasses import dataclass

from fastpipe.diagnosis.finding import Finding
from fastpipe.diagnosis.measurements import Measurements, Setting, Setup
from fastpipe.diagnosis.verdict import Part
from fastpipe.diagnosis.wording import duration, times

_MOST_MODULES = 12
EXPERIMENTS = {
    "real": "the real loop",
    "host_replay": "replayed host batches",
    "device_replay": "replayed device batches",
    "loader_alone": "the loader alone",
    "contended": "replay, loader running",
}


@dataclass(frozen=True)
class FigureTable:
    title: str
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Outline:
    verdict: str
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
        ["part", "share", "per step", "+/-", "gain if free"],
        [
            [p.name, f"{p.share:.0%}", duration(p.seconds), duration(p.noise), times(p.gain)]
            for p in parts.values()
        ],
    )
    advice = [(_gain_in_words(finding.gain), finding) for finding in findings]
    tables = [table for table in (_experiments(measured), _modules(measured)) if table.rows]
    settings = [[name, str(value)] for name, value in flat_settings(measured.setup).items()]
    return Outline(
        verdict,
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
    return times(gain) if times(gain).startswith("over") else f"up to {times(gain)}"


def _summary(measured: Measurements) -> str:
    timing = measured.real or measured.step
    what = "A step" if measured.real else "A replayed step"
    facts = [f"{what} takes {duration(timing.seconds)} on {measured.device}"]
    if measured.batch_size and timing.seconds:
        facts.append(f"{measured.batch_size / timing.seconds:,.0f} samples a second")
    if measured.trace:
        facts.append(f"{measured.trace.operations:,.0f} operations a step")
    return ", ".join(facts) + "."


def _experiments(measured: Measurements) -> FigureTable:
    timings = [(label, getattr(measured, name)) for name, label in EXPERIMENTS.items()]
    timings += [(f"replay, batch x{it.factor}", it.timing) for it in measured.larger_batches]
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
