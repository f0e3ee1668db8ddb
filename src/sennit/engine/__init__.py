"""`parallelize` applies the kinds of parallelism in one fixed order, and `Engine` runs the steps."""

from sennit.engine.engine import Engine
from sennit.engine.parallelize import parallelize
from sennit.engine.report import Report

__all__ = ["Engine", "Report", "parallelize"]
