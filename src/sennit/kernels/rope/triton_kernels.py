"""RoPE in one pass, where transformers' formula takes five kernels and moves ten times the heads' bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.triton_rows import WITH_FMA

TILE = 1024


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, pairs: int, transposed: bool) -> Tensor:
    """A `Rotate`. The result lies token by token in memory, as fused attention prefers it."""
    rows, count, length, width = heads.shape
    heads = heads if heads.stride(3) == 1 else heads.contiguous()
    strides = length * count * width, width, count * width, 1
    result = torch.empty_strided(heads.shape, strides, dtype=heads.dtype, device=heads.device)
    columns = triton.next_power_of_2(pairs)
    vectors = max(1, TILE // columns)
    total = rows * length * count
    sizes = total, count, length, length * (len(cos) > 1), *heads.stride()[:3]
    widths = width, pairs, cos.shape[2], vectors, columns
    _rotate[(triton.cdiv(total, vectors),)](
        heads, cos.contiguous(), sin.contiguous(), result, *sizes, transposed, *widths, **WITH_FMA
    )
    return result


@triton.jit(do_not_specialize=["total", "count", "length", "angles_per_row"])
def _rotate(
    heads: tl.tensor,  # [rows, count, length, WIDTH]
    cos: tl.tensor,  # [rows or 1, length, ANGLES]
    sin: tl.tensor,
    result: tl.tensor,  # [rows, length, count, WIDTH]
    total: int,
    count: int,
    length: int,
    angles_per_row: int,
    row_stride: int,
    head_stride: int,
    token_stride: int,
    TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes VECTORS heads of tokens, in the order of the result."""
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    head = (vector % count).to(tl.int64)
    token = (vector // count % length).to(tl.int64)
    row = (vector // count // length).to(tl.int64)
    source = heads + row * row_stride + head * head_stride + token * token_stride
    target = result + vector.to(tl.int64) * WIDTH
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (vector < total) & (columns < PAIRS)
    first = tl.load(source + columns, inside).to(tl.float32)
    second = tl.load(source + PAIRS + columns, inside).to(tl.float32)
    angle = (row * angles_per_row + token) * ANGLES + columns
    cos_first = tl.load(cos + angle, inside).to(tl.float32)
    sin_first = tl.load(sin + angle, inside).to(tl.float32)
    cos_second = tl.load(cos + angle + (ANGLES - PAIRS), inside).to(tl.float32)
    sin_second = tl.load(sin + angle + (ANGLES - PAIRS), inside).to(tl.float32)
    if TRANSPOSED:
        tl.store(target + columns, first * cos_first + second * sin_second, inside)
        tl.store(target + PAIRS + columns, second * cos_second - first * sin_first, inside)
    else:
        tl.store(target + columns, first * cos_first - second * sin_first, inside)
        tl.store(target + PAIRS + columns, second * cos_second + first * sin_second, inside)
    for start in range(2 * PAIRS, WIDTH, COLUMNS):
        passes = (vector < total) & (start + columns < WIDTH)
        tl.store(target + start + columns, tl.load(source + start + columns, passes), passes)
