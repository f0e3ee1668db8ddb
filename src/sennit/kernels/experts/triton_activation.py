"""The experts' gated activations in Triton, as parts for the GEMMs' epilogues and as kernels of their own.

GATE is a `Gate` as a tuple. All tensors are contiguous, and the arithmetic is in fp32.
"""

import triton
import triton.language as tl

from sennit.kernels.triton_rows import own_rows


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The activation, and its slopes along `gate` and `up`. The compiler drops what a caller leaves unused."""
    ALPHA: tl.constexpr = GATE[1]
    LIMIT: tl.constexpr = GATE[2]
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    if LIMIT is None:
        sigmoid = tl.sigmoid(gate)
        opened = gate * sigmoid
        value = opened * up
        along_gate = up * (sigmoid + opened * (1 - sigmoid))
        along_up = opened
    else:
        # `where`, since `minimum` would swallow a NaN.
        capped = tl.where(gate > LIMIT, LIMIT, gate)
        factor = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        sigmoid = tl.sigmoid(capped * ALPHA)
        opened = capped * sigmoid
        value = opened * factor
        along_gate = tl.where(gate > LIMIT, 0, factor * (sigmoid + ALPHA * opened * (1 - sigmoid)))
        along_up = tl.where(tl.abs(up) > LIMIT, 0, opened)
    return value, along_gate, along_up


@triton.jit
def _load_gate_and_up(
    preact: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1]
    is_row: tl.tensor,
    start: int,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if GATE[0]:
        both = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        pairs = tl.load(preact + (rows * (2 * WIDTH) + both), is_row & (both < 2 * WIDTH), 0)
        gate, up = pairs.reshape(ROWS, COLUMNS, 2).split()
    else:
        columns = start + tl.arange(0, COLUMNS)[None, :]
        gates = preact + (rows * (2 * WIDTH) + columns)
        gate = tl.load(gates, is_row & (columns < WIDTH), 0)
        up = tl.load(gates + WIDTH, is_row & (columns < WIDTH), 0)
    return gate, up


@triton.jit
def store_gradients(
    gradient: tl.tensor,  # [ROWS, COLUMNS], of `weighted`
    routing_weight: tl.tensor,  # [ROWS, 1]
    preact: tl.tensor,
    weighted: tl.tensor,  # None if nothing needs it again
    grad_preact: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1]
    is_row: tl.tensor,
    start: int,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Fills a tile of `weighted` and of `grad_preact`. Returns its terms of the routing weights' gradients: [ROWS]."""
    gate, up = _load_gate_and_up(preact, rows, is_row, start, GATE, WIDTH, ROWS, COLUMNS)
    value, along_gate, along_up = gated(gate, up, GATE)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    inside = is_row & (columns < WIDTH)
    if weighted is not None:
        tl.store(weighted + (rows * WIDTH + columns), value * routing_weight, inside)
    grad_gate = (gradient * routing_weight * along_gate).to(grad_preact.dtype.element_ty)
    grad_up = (gradient * routing_weight * along_up).to(grad_preact.dtype.element_ty)
    if GATE[0]:
        both = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        pairs = tl.interleave(grad_gate, grad_up)
        tl.store(grad_preact + (rows * (2 * WIDTH) + both), pairs, is_row & (both < 2 * WIDTH))
    else:
        gates = grad_preact + (rows * (2 * WIDTH) + columns)
        tl.store(gates, grad_gate, inside)
        tl.store(gates + WIDTH, grad_up, inside)
    return tl.sum(gradient * value, 1)


@triton.jit(do_not_specialize=["count"])
def activate(
    preact: tl.tensor,  # [count, 2 * WIDTH]
    routing_weights: tl.tensor,  # [count]
    weighted: tl.tensor,  # [count, WIDTH]
    count: int,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_rows(ROWS)
    start = tl.program_id(1) * COLUMNS
    gate, up = _load_gate_and_up(preact, rows, rows < count, start, GATE, WIDTH, ROWS, COLUMNS)
    value, _, _ = gated(gate, up, GATE)
    routing_weight = tl.load(routing_weights + rows, rows < count, 0).to(tl.float32)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(weighted + rows * WIDTH + columns, value * routing_weight, (rows < count) & (columns < WIDTH))


@triton.jit(do_not_specialize=["count"])
def activate_backward(
    preact: tl.tensor,  # [count, 2 * WIDTH]
    routing_weights: tl.tensor,  # [count]
    grad_weighted: tl.tensor,  # [count, WIDTH]
    weighted: tl.tensor,  # [count, WIDTH], made again for the down projection's gradient
    grad_preact: tl.tensor,  # [count, 2 * WIDTH]
    grad_routing: tl.tensor,  # [count]
    count: int,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes whole rows, so that no other adds to their routing weights' gradients."""
    rows = own_rows(ROWS)
    is_row = rows < count
    routing_weight = tl.load(routing_weights + rows, is_row, 0).to(tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        gradient = tl.load(grad_weighted + rows * WIDTH + columns, is_row & (columns < WIDTH), 0).to(tl.float32)
        total += store_gradients(
            gradient, routing_weight, preact, weighted, grad_preact, rows, is_row, start, GATE, WIDTH, ROWS, COLUMNS
        )
    tl.store(grad_routing + rows, total[:, None], is_row)
