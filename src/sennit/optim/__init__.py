"""Optimizers whose result does not depend on how the ranks share out the weights."""

from sennit.optim.lean_adamw import LeanAdamW

__all__ = ["LeanAdamW"]
