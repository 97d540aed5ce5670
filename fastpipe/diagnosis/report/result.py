"""The result of a diagnosis."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastpipe.diagnosis.advise.finding import Finding
from fastpipe.diagnosis.advise.loader_findings import loader_findings
from fastpipe.diagnosis.advise.step_findings import step_findings
from fastpipe.diagnosis.advise.verdict import Part, judge
from fastpipe.diagnosis.measure.measurements import Measurements
from fastpipe.diagnosis.report import stored
from fastpipe.diagnosis.report.outline import Outline, outline
from fastpipe.diagnosis.report.page import as_fragment, as_page
from fastpipe.diagnosis.report.text import as_text
from fastpipe.support.files import replacing


@dataclass(frozen=True, repr=False)
class Report:
    """Why a loop is slow, and what to change. Print it, show it in a notebook, or save it."""

    verdict: str  # "loader", "copy", "launch", "compute" or "unknown"
    reason: str
    parts: dict[str, Part]
    findings: list[Finding]  # the largest gain first
    notes: list[str]
    measurements: Measurements

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that `save` wrote as JSON."""
        return stored.read(cls, Path(path).expanduser())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json`, for `Report.load` and `fastpipe compare`, or one `.html` page."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ValueError(f"A report's name must end in .json or .html; got {str(path)!r}")
        text = stored.as_json(self) if suffix == ".json" else as_page(self._outline())
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self._outline())

    def _repr_html_(self) -> str:
        return as_fragment(self._outline())

    def _outline(self) -> Outline:
        return outline(
            self.verdict, self.reason, self.parts, self.findings, self.notes, self.measurements
        )


def report_on(measured: Measurements, notes: Sequence[str] = ()) -> Report:
    """Judge the measurements, and rank the advice that they support."""
    judgement = judge(measured)
    parts = judgement.parts
    findings = [*loader_findings(measured, parts), *step_findings(measured, parts)]
    findings.sort(key=lambda finding: -(finding.gain or 0.0))
    return Report(judgement.verdict, judgement.reason, parts, findings, list(notes), measured)
