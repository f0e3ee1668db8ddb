"""Triton kernels for the steps between the grouped products.

All tensors are contiguous. A program works on a tile of ROWS x COLUMNS, in fp32. Rows are numbered in int64, because
a tensor may have more than 2**31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def _own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # [ROWS, 1]


@triton.jit
def _own_columns(COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]  # [1, COLUMNS]


@triton.jit
def gather(
    source: tl.tensor,  # [tokens, WIDTH]
    tokens: tl.tensor,  # [count]
    result: tl.tensor,  # [count, WIDTH]
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _own_rows(ROWS), _own_columns(COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    token = tl.load(tokens + rows, mask=rows < count, other=0)
    tl.store(result + rows * WIDTH + columns, tl.load(source + token * WIDTH + columns, mask=inside), mask=inside)


@triton.jit
def combine(
    source: tl.tensor,  # [routed, WIDTH]
    places: tl.tensor,  # [count, K], each choice's row of `source`, or -1
    result: tl.tensor,  # [count, WIDTH]
    count: int,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _own_rows(ROWS), _own_columns(COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(K):
        place = tl.load(places + rows * K + choice, mask=rows < count, other=-1)
        total += tl.load(source + place * WIDTH + columns, mask=inside & (place >= 0), other=0).to(tl.float32)
    tl.store(result + rows * WIDTH + columns, total, mask=inside)


@triton.jit
def gated_silu(
    first: tl.tensor,  # [count, 2 * WIDTH]
    shares: tl.tensor,  # [count]
    weighted: tl.tensor,  # [count, WIDTH]
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _own_rows(ROWS), _own_columns(COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    gates = rows * (2 * WIDTH) + columns
    share = tl.load(shares + rows, mask=rows < count, other=0).to(tl.float32)
    gate = tl.load(first + gates, mask=inside, other=0).to(tl.float32)
    up = tl.load(first + gates + WIDTH, mask=inside, other=0).to(tl.float32)
    tl.store(weighted + rows * WIDTH + columns, gate * tl.sigmoid(gate) * up * share, mask=inside)


@triton.jit
def gated_silu_backward(
    first: tl.tensor,  # [count, 2 * WIDTH]
    shares: tl.tensor,  # [count]
    to_weighted: tl.tensor,  # [count, WIDTH]
    weighted: tl.tensor,  # [count, WIDTH], made again for the down projection's gradient
    to_first: tl.tensor,  # [count, 2 * WIDTH]
    to_shares: tl.tensor,  # [count]
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, so that no other adds to their routing weights' gradients."""
    rows = _own_rows(ROWS)
    share = tl.load(shares + rows, mask=rows < count, other=0).to(tl.float32)
    to_share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < WIDTH)
        gates, outputs = rows * (2 * WIDTH) + columns, rows * WIDTH + columns
        gate = tl.load(first + gates, mask=inside, other=0).to(tl.float32)
        up = tl.load(first + gates + WIDTH, mask=inside, other=0).to(tl.float32)
        gradient = tl.load(to_weighted + outputs, mask=inside, other=0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        opened = gate * sigmoid
        to_share += gradient * opened * up
        tl.store(weighted + outputs, opened * up * share, mask=inside)
        tl.store(to_first + gates, gradient * share * up * (sigmoid + opened * (1 - sigmoid)), mask=inside)
        tl.store(to_first + gates + WIDTH, gradient * share * opened, mask=inside)
    tl.store(to_shares + rows, tl.sum(to_share, axis=1)[:, None], mask=rows < count)
