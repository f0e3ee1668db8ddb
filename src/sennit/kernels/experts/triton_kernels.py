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
    preact: tl.tensor,  # [count, 2 * WIDTH]
    routing_weights: tl.tensor,  # [count]
    weighted: tl.tensor,  # [count, WIDTH]
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = _own_rows(ROWS), _own_columns(COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    gates = rows * (2 * WIDTH) + columns
    routing_weight = tl.load(routing_weights + rows, mask=rows < count, other=0).to(tl.float32)
    gate = tl.load(preact + gates, mask=inside, other=0).to(tl.float32)
    up = tl.load(preact + gates + WIDTH, mask=inside, other=0).to(tl.float32)
    tl.store(weighted + rows * WIDTH + columns, gate * tl.sigmoid(gate) * up * routing_weight, mask=inside)


@triton.jit
def store_gated_silu_gradients(
    preact: tl.tensor,
    routing_weight: tl.tensor,  # [ROWS, 1]
    gradient: tl.tensor,  # [ROWS, COLUMNS], of `weighted`
    weighted: tl.tensor,
    grad_preact: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Fills a tile of `weighted` and of `grad_preact`. Returns the tile's terms of the routing weights' gradients."""
    gates = rows * (2 * WIDTH) + columns
    gate = tl.load(preact + gates, mask=inside, other=0).to(tl.float32)
    up = tl.load(preact + gates + WIDTH, mask=inside, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    opened = gate * sigmoid
    tl.store(weighted + rows * WIDTH + columns, opened * up * routing_weight, mask=inside)
    tl.store(grad_preact + gates, gradient * routing_weight * up * (sigmoid + opened * (1 - sigmoid)), mask=inside)
    tl.store(grad_preact + gates + WIDTH, gradient * routing_weight * opened, mask=inside)
    return gradient * opened * up


@triton.jit
def gated_silu_backward(
    preact: tl.tensor,  # [count, 2 * WIDTH]
    routing_weights: tl.tensor,  # [count]
    grad_weighted: tl.tensor,  # [count, WIDTH]
    weighted: tl.tensor,  # [count, WIDTH], made again for the down projection's gradient
    grad_preact: tl.tensor,  # [count, 2 * WIDTH]
    grad_routing: tl.tensor,  # [count]
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, so that no other adds to their routing weights' gradients."""
    rows = _own_rows(ROWS)
    routing_weight = tl.load(routing_weights + rows, mask=rows < count, other=0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < WIDTH)
        gradient = tl.load(grad_weighted + rows * WIDTH + columns, mask=inside, other=0).to(tl.float32)
        grad_weight += store_gated_silu_gradients(
            preact, routing_weight, gradient, weighted, grad_preact, rows, columns, inside, WIDTH
        )
    tl.store(grad_routing + rows, tl.sum(grad_weight, axis=1)[:, None], mask=rows < count)
