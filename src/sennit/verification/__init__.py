"""Checks a layout against the unmodified model in one process."""

from sennit.verification.check import verify
from sennit.verification.verdict import Verdict

__all__ = ["Verdict", "verify"]
