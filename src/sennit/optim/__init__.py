"""Optimizers whose result does not depend on how the ranks share out the weights."""

from sennit.optim.lean_adamw import LeanAdamW
from sennit.optim.muon import Muon

__all__ = ["LeanAdamW", "Muon"]
