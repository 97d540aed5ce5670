"""A diagnosis as text, as a page and as JSON."""

from fastpipe.diagnosis.report.report import Report

__all__ = ["Report"]
