"""Measures how much of what training changed is left after rounding.

A LoRA's update is often smaller than half the distance between two four-bit numbers. Rounding then takes most weights
back to where they started, and nothing but a measurement shows that.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from sennit.kernels.dequantize.rounding import Rounding


@dataclass(frozen=True)
class Survival:
    """Sums over the quantized tensors that differ from the source's."""

    change: float = 0.0
    """The squared norm of trained - source."""
    kept: float = 0.0
    """Its dot product with the difference between the two after rounding."""
    error: float = 0.0
    """The squared norm of rounded - trained."""

    @classmethod
    def of(cls, source: Tensor, trained: Tensor, rounding: Rounding) -> "Survival":
        rounded = rounding(trained)
        change = trained - source
        kept = (change * (rounded - rounding(source))).sum()
        return cls(float(change.square().sum()), float(kept), float((rounded - trained).square().sum()))

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(self.change + other.change, self.kept + other.kept, self.error + other.error)

    @property
    def share(self) -> float:
        """Of the change, along its own direction."""
        return self.kept / self.change if self.change else 1.0

    @property
    def relative_error(self) -> float:
        """The norm of the rounding error, over that of the change."""
        return math.sqrt(self.error / self.change) if self.change else 0.0

    def __str__(self) -> str:
        return (
            f"Rounding kept {self.share:.0%} of what training changed in the quantized weights, and its error is "
            f"{self.relative_error:.2g} times the size of that change. To lose nothing, train with qat."
        )
