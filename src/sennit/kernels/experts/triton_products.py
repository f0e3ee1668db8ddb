"""Launches Triton's grouped products. Triton is optional, so this is imported only when it is asked for."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from sennit.kernels.experts import triton_product_kernels as kernels
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.grouped_products import GroupedProducts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Routes
from sennit.kernels.experts.projection import Projection
from sennit.kernels.experts.steps import Steps

TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64}
LAUNCH = {"num_warps": 8, "num_stages": 3}
"""These fit the 99 KiB of shared memory of the smallest cards. An autotuner would change sums from run to run."""


class Rows(NamedTuple):
    """`source[tokens]`, which the kernels gather as they read. With no `tokens`, `source` itself."""

    source: Tensor
    tokens: Tensor | None

    @classmethod
    def of(cls, rows: "Rows | Tensor") -> "Rows":
        return rows if isinstance(rows, Rows) else cls(rows.contiguous(), None)


def _tile(**lengths: int) -> dict[str, int]:
    """Shrinks the tile to a narrow matrix, such as a low-rank factor. `tl.dot` takes no side under 16."""
    return TILE | {side: min(TILE[side], max(16, triton.next_power_of_2(n))) for side, n in lengths.items()}


class TritonProducts(GroupedProducts):
    def __init__(self, routes: Routes, steps: Steps) -> None:
        super().__init__(routes, steps)
        self._bounds = F.pad(F.pad(routes.ends.long(), (1, 0)), (0, 1), value=len(routes.slots))

    def rows_of(self, source: Tensor) -> Rows:
        return Rows(source.contiguous(), self.routes.tokens)

    def times(self, rows: Rows | Tensor, stack: Any) -> Tensor:
        result = stack.new_empty(len(self.routes.slots), stack.shape[2])
        self._multiply(rows, stack, result)
        return result

    def add_product(self, main_grad: MainGrad, left: Rows | Tensor, right: Rows | Tensor) -> None:
        def work() -> None:
            gradient, overwrite = main_grad.claim_all()
            experts, height, width = gradient.shape
            tile = _tile(ROWS=height, COLUMNS=width)
            grid = triton.cdiv(height, tile["ROWS"]) * triton.cdiv(width, tile["COLUMNS"]), experts
            tensors = *Rows.of(left), *Rows.of(right), self._bounds, gradient
            kernels.add_product[grid](*tensors, overwrite, height, width, gradient.stride(), **tile, **LAUNCH)

        main_grad.submit(work)

    def up_and_activate(
        self, up: Projection, bias: Tensor | None, hidden: Tensor, routing_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        if bias is not None or not self._can_fuse(up):
            return super().up_and_activate(up, bias, hidden, routing_weights)
        count, first = len(routing_weights), up.stack.shape[2]
        preact, weighted = hidden.new_empty(count, first), hidden.new_empty(count, first // 2)
        self._multiply(self.rows_of(hidden), up.stack, preact, "gated_silu", (routing_weights, weighted, None, None))
        return preact, weighted

    def down_and_activate_backward(
        self, down: Projection, grad_result: Rows | Tensor, preact: Tensor, routing_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._can_fuse(down):
            return super().down_and_activate_backward(down, grad_result, preact, routing_weights)
        count, width = len(preact), down.stack.shape[1]
        weighted, grad_preact = preact.new_empty(count, width), preact.new_empty(preact.shape)
        parts = preact.new_empty(count, triton.cdiv(width, TILE["COLUMNS"]), dtype=torch.float32)
        extras = routing_weights, weighted, preact.contiguous(), parts
        self._multiply(grad_result, down.stack.mT, grad_preact, "gated_silu_backward", extras)
        return weighted, grad_preact, parts.sum(1)

    def _can_fuse(self, projection: Projection) -> bool:
        """A low-rank update, like a bias, comes between the product and the activation."""
        return isinstance(self.steps.activation, GatedSilu) and projection.a is None

    def _multiply(
        self, rows: Rows | Tensor, stack: Tensor, result: Tensor, epilogue: str | None = None, extras: Any = (None,) * 4
    ) -> None:
        experts, inner, width = stack.shape
        tile = _tile(DEPTH=inner, COLUMNS=width)
        # The host does not know the experts' counts, so it allows for a part-filled tile at the end of each.
        programs = (triton.cdiv(len(result), tile["ROWS"]) + experts) * triton.cdiv(width, tile["COLUMNS"])
        tensors = *Rows.of(rows), stack, self._bounds, result, *extras
        sizes = experts, triton.next_power_of_2(experts), inner, width, stack.stride()
        kernels.multiply[(programs,)](*tensors, epilogue, *sizes, **tile, **LAUNCH)
