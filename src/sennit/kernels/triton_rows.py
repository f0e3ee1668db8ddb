"""Triton kernels that move whole rows: a gather, and a sum of the rows that belong to each token.

The sum reads each row once and keeps the total in registers. PyTorch needs either a pass over an fp32 total for each
source, or `embedding_bag`, which also loads the places that are empty.

Rows are numbered in int64, because a tensor may have more than 2**31 elements.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

TILE = 2048
"""Elements for one program: 16 for each thread of its four warps."""

WITH_FMA = {"enable_fp_fusion": True}
"""Every launch names this setting, since Triton 3.9 warns that its default will change."""


def tiling(width: int) -> dict[str, Any]:
    # A width such as 768 fills three tiles of 256, but would leave a quarter of one tile of 1,024 idle.
    columns = min(triton.next_power_of_2(width), 256)
    return {"ROWS": TILE // columns, "COLUMNS": columns} | WITH_FMA


def grid_of(count: int, width: int) -> tuple[int, int]:
    tile = tiling(width)
    return triton.cdiv(count, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"])


def with_dense_rows(matrix: Tensor) -> Tensor:
    """The kernels take gaps between rows, but none within a row."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def gather_rows(source: Tensor, tokens: Tensor) -> Tensor:
    """`source[tokens]`"""
    source = with_dense_rows(source)
    count = len(tokens)
    width = source.shape[1]
    result = source.new_empty(count, width)
    _gather[grid_of(count, width)](source, tokens.contiguous(), result, count, source.stride(0), width, **tiling(width))
    return result


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum of the rows that `places` [tokens, k] names. A place of -1 is empty."""
    rows = with_dense_rows(rows)
    (count, k) = places.shape
    width = rows.shape[1]
    result = rows.new_empty(count, width)
    # Left to itself, the assembler spills a register to reach a round number.
    settings = tiling(width) | {"maxnreg": 128}
    _sum[grid_of(count, width)](rows, places.contiguous(), result, count, k, rows.stride(0), width, **settings)
    return result


@triton.jit
def own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # [ROWS, 1]


@triton.jit(do_not_specialize=["count"])
def _gather(
    source: tl.tensor,  # [tokens, WIDTH]
    tokens: tl.tensor,  # [count]
    result: tl.tensor,  # [count, WIDTH]
    count: int,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_rows(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    token = tl.load(tokens + rows, rows < count, 0).to(tl.int64)
    tl.store(result + rows * WIDTH + columns, tl.load(source + token * STRIDE + columns, inside), inside)


@triton.jit(do_not_specialize=["count"])
def _sum(
    source: tl.tensor,  # [rows, WIDTH]
    places: tl.tensor,  # [count, K]
    result: tl.tensor,  # [count, WIDTH]
    count: int,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It gathers. Atomic adds would give another sum, and so other routes, when a block is recomputed."""
    rows = own_rows(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.range(K, loop_unroll_factor=4):
        place = tl.load(places + rows * K + choice, rows < count, -1).to(tl.int64)
        total += tl.load(source + place * STRIDE + columns, inside & (place >= 0), 0).to(tl.float32)
    tl.store(result + rows * WIDTH + columns, total, inside)
