"""A `transformers.Trainer` script runs on Sennit with this import in place of its own."""

from sennit.compat.transformers.trainer import Trainer

__all__ = ["Trainer"]
