"""A diagnosis as text, as a page and as JSON."""

from fastpipe.diagnosis.report.result import Report

__all__ = ["Report"]
