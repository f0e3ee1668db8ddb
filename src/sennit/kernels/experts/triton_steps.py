"""Launches the Triton kernels. Triton is optional, so this is imported only when it is asked for."""

import torch
import triton
from torch import Tensor

from sennit.kernels.experts import triton_kernels as kernels
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.steps import Steps

TILE = 2048
"""Elements for one program: 16 for each thread of its four warps."""


def tiling(width: int) -> dict[str, int]:
    # A width such as 768 fills three tiles of 256, but would leave a quarter of one tile of 1,024 idle.
    columns = min(triton.next_power_of_2(width), 256)
    return {"WIDTH": width, "ROWS": TILE // columns, "COLUMNS": columns}


def _over_tiles(kernel: triton.JITFunction, inputs: list[Tensor], count: int, width: int, **constants: int) -> Tensor:
    result, tile = inputs[0].new_empty(count, width), tiling(width)
    grid = (triton.cdiv(count, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"]))
    kernel[grid](*(tensor.contiguous() for tensor in inputs), result, count, **constants, **tile)
    return result


class TritonSteps(Steps):
    def gather(self, source: Tensor, tokens: Tensor) -> Tensor:
        return _over_tiles(kernels.gather, [source, tokens], len(tokens), source.shape[1])

    def combine(self, rows: Tensor, places: Tensor) -> Tensor:
        return _over_tiles(kernels.combine, [rows, places], len(places), rows.shape[1], K=places.shape[1])

    def activate(self, preact: Tensor, routing_weights: Tensor) -> Tensor:
        if not isinstance(self.activation, GatedSilu):
            return super().activate(preact, routing_weights)
        return _over_tiles(kernels.gated_silu, [preact, routing_weights], len(preact), preact.shape[1] // 2)

    def activate_backward(
        self, preact: Tensor, routing_weights: Tensor, grad_weighted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(self.activation, GatedSilu):
            return super().activate_backward(preact, routing_weights, grad_weighted)
        count, width = grad_weighted.shape
        results = (
            preact.new_empty(count, width),
            preact.new_empty(preact.shape),
            preact.new_empty(count, dtype=torch.float),
        )
        inputs, tile = (tensor.contiguous() for tensor in (preact, routing_weights, grad_weighted)), tiling(width)
        kernels.gated_silu_backward[(triton.cdiv(count, tile["ROWS"]),)](*inputs, *results, count, **tile)
        return results
