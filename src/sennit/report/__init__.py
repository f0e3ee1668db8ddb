"""Turns a run's metrics into one HTML page."""

from sennit.report.page import write_report

__all__ = ["write_report"]
