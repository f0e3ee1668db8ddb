"""`LeanAdamW`'s update, as an entry in the table of kernels. An implementation is called as `lean_adamw_step` is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.kernels.lean_adamw.step import Rates, lean_adamw_step
from sennit.kernels.table import Candidate, Case, Gpu, Operation, random_values

TRIAL_ROWS = 4096
RATES = Rates(0.9, 0.1, 0.999, 0.001, 3.0, 1e-8, 0.9999, 1e-3)


@dataclass(frozen=True)
class LeanUpdate(Operation):
    """`dtype` is fp32: that of the gradients. Weights in one piece and in two halves are both tried."""

    name = "LeanAdamW"
    is_exact = True

    def plain(self) -> Candidate:
        return Candidate("operators", "torch", lambda: lean_adamw_step)

    def faster(self, gpu: Gpu) -> list[Candidate]:
        return [Candidate("triton", "triton", _on_triton)] if gpu.runs_triton else []

    def cases(self, device: torch.device) -> Iterator[Case]:
        yield Case("a large weight in two halves", _case(device, TRIAL_ROWS, 2048, torch.bfloat16))
        yield Case("a large weight", _case(device, TRIAL_ROWS, 768, torch.float32))
        yield Case("a small weight", _case(device, 37, 3, torch.float32))


def _case(device: torch.device, rows: int, width: int, stored: torch.dtype) -> Callable[[Any, Any], list[Tensor]]:
    draw = random_values(device, torch.float32)
    gradients = draw(rows, width)
    keys = draw(rows).view(torch.int32), draw(width).view(torch.int32)
    state = [draw(rows, width).bfloat16(), draw(rows, width).square().bfloat16(), draw(rows, width).to(stored)]
    if stored == torch.bfloat16:
        state.append(draw(rows, width).view(torch.int32).to(torch.int16))

    def run(step: Any, _dtype: torch.dtype) -> list[Tensor]:
        results = [each.clone() for each in state]
        step(RATES, *keys, gradients, *results)
        return results

    return run


def _on_triton() -> Any:
    from sennit.kernels.lean_adamw.triton_kernels import triton_step

    return triton_step
