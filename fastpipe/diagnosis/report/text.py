"""A report for a terminal or a log: plain text that any encoding can hold."""

import textwrap

from fastpipe.diagnosis.report.outline import FigureTable, Outline
from fastpipe.support.wording import aligned, printable

_WIDTH = 88
_BAR = 12


def as_text(report: Outline) -> str:
    lines = [printable(report.headline), _wrap(report.reason), _wrap(report.summary)]
    title, headings, *rows = table_lines(report.breakdown)
    lines += ["", title, headings]
    for row, part in zip(rows, report.parts, strict=True):
        lines.append(f"{row}  {'#' * round(_BAR * min(1, part.share))}".rstrip())
    if report.findings:
        lines += ["", "What to change"]
    for number, (gain, finding) in enumerate(report.findings, 1):
        lines.append(_wrap(f"{finding.title} ({gain})", f"{number:>3}. "))
        lines.append(_wrap(finding.detail, " " * 5))
        lines += [" " * 9 + printable(line) for line in finding.change.split("\n")]
    for table in report.tables:
        lines += ["", *table_lines(table)]
    if report.notes:
        lines += ["", "Notes", *(_wrap(note, "  - ") for note in report.notes)]
    return "\n".join(lines)


def table_lines(table: FigureTable, left: int = 1) -> list[str]:
    """The title, the headings and the rows, with the first `left` columns flush left."""
    return [table.title, *(f"  {line}" for line in aligned([table.headings, *table.rows], left))]


def _wrap(text: str, start: str = "") -> str:
    # A path is never broken, so that a terminal can still turn file:line into a link.
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
