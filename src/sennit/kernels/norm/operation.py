"""An RMS norm, as an entry in the table of kernels. An implementation is called as `reference_rms_norm` is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.norm.reference import reference_rms_norm
from sennit.kernels.table import TRIAL_TOKENS, Candidate, Case, Gpu, Operation, as_leaf, random_values

WIDEST_IN_TRITON = 8192
"""A program keeps a whole row in its registers."""


@dataclass(frozen=True)
class RMSNorm(Operation):
    name = "RMS norm"
    width: int
    epsilon: float
    offset: float = 0.0
    trains: bool = True

    def plain(self) -> Candidate:
        return Candidate("operators", "torch", lambda: reference_rms_norm)

    def faster(self, gpu: Gpu) -> list[Candidate]:
        fits = gpu.runs_triton and self.width <= WIDEST_IN_TRITON
        on_triton = [Candidate("triton", "triton", _on_triton)] if fits else []
        return [*on_triton, Candidate("rms_norm", "torch", lambda: _on_torch)]

    def cases(self, device: torch.device) -> Iterator[Case]:
        # A narrow norm is one over each head of each token.
        yield Case("a pass", self._case(device, TRIAL_TOKENS * max(1, min(16, 2048 // self.width))))
        yield Case("a few rows", self._case(device, 37))

    def _case(self, device: torch.device, rows: int) -> Callable[[Any, torch.dtype], list[Tensor]]:
        draw = random_values(device, self.dtype)
        values = draw(1, rows, self.width)
        weights = draw(self.width)
        grad_output = draw(1, rows, self.width)

        def run(implementation: Any, dtype: torch.dtype) -> list[Tensor]:
            input = as_leaf(values, dtype)
            weight = as_leaf(weights, dtype, self.trains)
            output = implementation(input, weight, self.epsilon, self.offset)
            return [output, *torch.autograd.grad(output, [input, weight][: 1 + self.trains], grad_output.to(dtype))]

        return run


def _on_torch(input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """On CUDA `rms_norm` is one fused kernel."""
    if not offset:
        return F.rms_norm(input, weight.shape, weight, epsilon)
    # In 16 bits, `1 + weight` would lose most of a small weight's digits.
    normed = F.rms_norm(input, weight.shape, None, epsilon)
    return torch.addcmul(normed, normed, weight)


def _on_triton() -> Any:
    from sennit.kernels.norm.triton_kernels import TritonRMSNorm

    return TritonRMSNorm.apply
