"""Triton kernels for the grouped products. A program sums one tile of ROWS x COLUMNS in fp32, DEPTH terms at a time.

No two programs write the same element, so a result is the same from run to run. Rows and experts are numbered in int64.
`bounds` [EXPERTS + 2] holds where each expert's rows start, where the rows with no expert start, and where those end.
An operand that comes with `tokens` is gathered as it is read. Only the stacks may be strided.
"""

import triton
import triton.language as tl

from sennit.kernels.experts.triton_kernels import store_gated_silu_gradients


@triton.jit
def _own_tile(row_tiles: int, COLUMN_TILES: tl.constexpr, program: int) -> tuple[tl.tensor, tl.tensor]:
    # Programs that run together take a block of eight tiles' rows, so that they find each other's operands in cache.
    return tl.swizzle2d(program // COLUMN_TILES, program % COLUMN_TILES, row_tiles, COLUMN_TILES, 8)


@triton.jit
def _find_rows(
    bounds: tl.tensor, tile: int, EXPERTS: tl.constexpr, SEARCH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its rows, and which of them exist. Tiles after the last expert's get the rows with none."""
    experts = tl.arange(0, SEARCH)
    is_expert = experts < EXPERTS
    lengths = tl.load(bounds + experts + 1, is_expert, 0) - tl.load(bounds + experts, is_expert, 0)
    tiles = tl.cdiv(lengths, ROWS)
    is_earlier = is_expert & (tl.cumsum(tiles, 0) <= tile)
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    rows = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    return expert, rows, rows < tl.load(bounds + expert + 1)


@triton.jit
def _row_starts(source: tl.tensor, tokens: tl.tensor, rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> int:
    if tokens is not None:
        rows = tl.load(tokens + rows, exists, 0)
    return source + rows * WIDTH


@triton.jit
def multiply(
    source: tl.tensor,  # [count, INNER], or [tokens, INNER]
    tokens: tl.tensor,  # [count], or None
    stack: tl.tensor,  # [EXPERTS, INNER, WIDTH]
    bounds: tl.tensor,
    result: tl.tensor,  # [count, WIDTH]. With "gated_silu_backward", the gradient of `preact`
    routing_weights: tl.tensor,  # [count]. It and those below are None unless the EPILOGUE needs them
    weighted: tl.tensor,  # the activation times the routing weights
    preact: tl.tensor,  # [count, 2 * WIDTH]
    grad_routing: tl.tensor,  # [count, COLUMN_TILES], each tile's part of the sum
    EPILOGUE: tl.constexpr,  # None, "gated_silu" or "gated_silu_backward"
    EXPERTS: tl.constexpr,
    SEARCH: tl.constexpr,  # a power of two, at least EXPERTS
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,  # of `stack`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row times its expert's matrix. A row with no expert gives zeros, and is not multiplied."""
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_tile, column_tile = _own_tile(tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES, tl.program_id(0))
    expert, rows, exists = _find_rows(bounds, row_tile, EXPERTS, SEARCH, ROWS)
    HALF: tl.constexpr = COLUMNS // 2
    if EPILOGUE == "gated_silu":
        # The left half of the tile takes gates, and the right half the columns that they open.
        units = column_tile * HALF + tl.arange(0, COLUMNS) % HALF
        columns, is_column = units + tl.arange(0, COLUMNS) // HALF * (WIDTH // 2), units < WIDTH // 2
    else:
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        is_column = columns < WIDTH
    terms = tl.arange(0, DEPTH)
    left = _row_starts(source, tokens, rows, exists, INNER)[:, None] + terms[None, :]
    right = stack + expert * STRIDES[0] + terms[:, None] * STRIDES[1] + columns[None, :] * STRIDES[2]
    rows, exists, columns, is_column = rows[:, None], exists[:, None], columns[None, :], is_column[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, tl.where(expert < EXPERTS, INNER, 0), DEPTH):
        is_term = terms < INNER - start
        inputs, weights = tl.load(left, exists & is_term[None, :], 0), tl.load(right, is_term[:, None] & is_column, 0)
        total = tl.dot(inputs, weights, total)
        left, right = left + DEPTH, right + DEPTH * STRIDES[1]

    inside = exists & is_column
    if EPILOGUE is not None:
        routing_weight = tl.load(routing_weights + rows, exists, 0).to(tl.float32)
    if EPILOGUE == "gated_silu_backward":
        parts = store_gated_silu_gradients(
            preact, routing_weight, total, weighted, result, rows, columns, inside, WIDTH
        )
        tl.store(grad_routing + rows * COLUMN_TILES + column_tile, tl.sum(parts, 1)[:, None], exists)
    else:
        rounded = total.to(result.dtype.element_ty)
        tl.store(result + rows * WIDTH + columns, rounded, inside)
        if EPILOGUE == "gated_silu":
            # Backward will see the rounded values, so these are the ones to activate.
            gate, up = rounded.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
            gate, outputs = gate.to(tl.float32), column_tile * HALF + tl.arange(0, HALF)[None, :]
            value = gate * tl.sigmoid(gate) * up.to(tl.float32) * routing_weight
            tl.store(weighted + rows * (WIDTH // 2) + outputs, value, exists & (outputs < WIDTH // 2))


@triton.jit
def add_product(
    left: tl.tensor,  # [count, HEIGHT], or [tokens, HEIGHT]
    left_tokens: tl.tensor,  # [count], or None
    right: tl.tensor,  # [count, WIDTH], or [tokens, WIDTH]
    right_tokens: tl.tensor,  # [count], or None
    bounds: tl.tensor,
    gradient: tl.tensor,  # [experts, HEIGHT, WIDTH]
    OVERWRITE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,  # of `gradient`
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds `left.T @ right`, over each expert's rows, to that expert's gradient. With no rows that is exact zeros."""
    expert = tl.program_id(1).to(tl.int64)
    row_tile, column_tile = _own_tile((HEIGHT + ROWS - 1) // ROWS, (WIDTH + COLUMNS - 1) // COLUMNS, tl.program_id(0))
    rows = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total, end = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), end, DEPTH):
        slots = start + tl.arange(0, DEPTH).to(tl.int64)
        exists = slots < end
        lefts = _row_starts(left, left_tokens, slots, exists, HEIGHT)[None, :] + rows
        rights = _row_starts(right, right_tokens, slots, exists, WIDTH)[:, None] + columns
        has_left, has_right = (rows < HEIGHT) & exists[None, :], exists[:, None] & (columns < WIDTH)
        total = tl.dot(tl.load(lefts, has_left, 0), tl.load(rights, has_right, 0), total)
    own = gradient + expert * STRIDES[0] + rows * STRIDES[1] + columns * STRIDES[2]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    if not OVERWRITE:
        total += tl.load(own, inside, 0).to(tl.float32)
    tl.store(own, total, inside)
