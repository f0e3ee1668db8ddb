"""RoPE, as an entry in the table of kernels. An implementation is a `Rotate`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.kernels.rope.rotation import Rotation, reference_rotate, rotate_in_few_passes
from sennit.kernels.table import TRIAL_TOKENS, Candidate, Case, Gpu, Operation, as_leaf, random_values


@dataclass(frozen=True)
class Rope(Operation):
    name = "RoPE"
    width: int
    """Of a head."""
    pairs: int
    angles: int
    """The width of cos and sin."""

    def plain(self) -> Candidate:
        return Candidate("operators", "torch", lambda: reference_rotate)

    def faster(self, gpu: Gpu) -> list[Candidate]:
        compiled = [
            Candidate("triton", "triton", _on_triton),
            Candidate("inductor", "inductor", lambda: torch.compile(reference_rotate, dynamic=True)),
        ]
        return [*(compiled if gpu.runs_triton else []), Candidate("addcmul", "torch", lambda: rotate_in_few_passes)]

    def cases(self, device: torch.device) -> Iterator[Case]:
        yield Case("a pass", self._case(device, rows=2, heads=16, length=TRIAL_TOKENS // 2, angle_rows=2))
        yield Case("shared positions", self._case(device, rows=3, heads=5, length=19, angle_rows=1))

    def _case(
        self, device: torch.device, rows: int, heads: int, length: int, angle_rows: int
    ) -> Callable[[Any, torch.dtype], list[Tensor]]:
        draw = random_values(device, self.dtype)
        values, grad_output = (draw(rows, length, heads, self.width).transpose(1, 2) for _ in range(2))
        cos, sin = (draw(angle_rows, length, self.angles) for _ in range(2))

        def run(rotate: Any, dtype: torch.dtype) -> list[Tensor]:
            input = as_leaf(values, dtype)
            output = Rotation.apply(rotate, input, cos.to(dtype), sin.to(dtype), self.pairs, False)
            return [output, *torch.autograd.grad(output, input, grad_output.to(dtype))]

        return run


def _on_triton() -> Any:
    from sennit.kernels.rope.triton_kernels import rotate

    return rotate
