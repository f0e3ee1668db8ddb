"""RMS normalisation in one pass forward and one backward.

PyTorch's fused kernel gives each row a block of threads, most of which idle on a head of 128, and its backward reads
both operands twice. Here a program takes as many rows as fill it, and finds both gradients in one read.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.norm.reference import differentiable_gradients
from sennit.kernels.triton_rows import WITH_FMA, own_rows

TILE = 2048
MOST_PROGRAMS = 512
"""In backward. Each has its own sum of the weight's gradient, so that the order of the terms is fixed."""


class TritonRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        output = input.new_empty(input.shape)
        count = input.numel() // len(weight)
        tile = _tiling(len(weight))
        grid = (triton.cdiv(count, tile["ROWS"]),)
        _forward[grid](input.contiguous(), weight.contiguous(), output, count, epsilon, offset, **tile)
        ctx.save_for_backward(input, weight)
        ctx.settings = epsilon, offset
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight) = ctx.saved_tensors
        (epsilon, offset) = ctx.settings
        if torch.is_grad_enabled():
            return *differentiable_gradients(input, weight, epsilon, offset, grad_output), None, None
        count = input.numel() // len(weight)
        tile = _tiling(len(weight))
        programs = min(MOST_PROGRAMS, triton.cdiv(count, tile["ROWS"]))
        grad_input = input.new_empty(input.shape)
        sums = input.new_empty(programs, len(weight), dtype=torch.float32) if ctx.needs_input_grad[1] else None
        read = input.contiguous(), weight.contiguous(), grad_output.contiguous()
        _backward[(programs,)](*read, grad_input, sums, count, epsilon, offset, **tile)
        return grad_input, None if sums is None else sums.sum(0), None, None


def _tiling(width: int) -> dict[str, Any]:
    columns = triton.next_power_of_2(width)
    sizes = {"WIDTH": width, "ROWS": max(1, TILE // columns), "COLUMNS": columns}
    return sizes | {"num_warps": max(4, columns // 512)} | WITH_FMA


@triton.jit(do_not_specialize=["count"])
def _forward(
    input: tl.tensor,  # [count, WIDTH]
    weight: tl.tensor,  # [WIDTH]
    output: tl.tensor,
    count: int,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_rows(ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    values = tl.load(input + rows * WIDTH + columns, inside, 0).to(tl.float32)
    factors = tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32) + OFFSET
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + EPSILON)
    tl.store(output + rows * WIDTH + columns, values * scale * factors, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    input: tl.tensor,  # [count, WIDTH]
    weight: tl.tensor,
    grad_output: tl.tensor,
    grad_input: tl.tensor,
    sums: tl.tensor,  # [programs, WIDTH], or None if the weight is frozen
    count: int,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    factors = tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32) + OFFSET
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (rows < count) & (columns < WIDTH)
        values = tl.load(input + rows * WIDTH + columns, inside, 0).to(tl.float32)
        gradient = tl.load(grad_output + rows * WIDTH + columns, inside, 0).to(tl.float32)
        scale = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + EPSILON), 0)
        normed = values * scale
        grad_normed = gradient * factors
        along_row = tl.sum(grad_normed * normed, 1)[:, None] / WIDTH
        tl.store(grad_input + rows * WIDTH + columns, (grad_normed - normed * along_row) * scale, inside)
        grad_weight += gradient * normed
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + columns, tl.sum(grad_weight, 0)[None, :], columns < WIDTH)
