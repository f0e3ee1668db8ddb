"""Grouped GEMMs in Triton. A program sums one tile of ROWS x COLUMNS in fp32, DEPTH terms at a time.

The rows are the (token, choice) slots, sorted by expert, and `bounds` [experts + 1] says where each expert's begin. The
host never reads it. Slots that have no expert come last, and nothing reads or writes their rows.

What is fused costs a GEMM little, and saves a pass over memory. A gathered row is still a long contiguous read. The
bias and the activation work on the tile while it is in registers. LoRA's update is one more step of the sum. A weight
gradient is added to its fp32 total without first being rounded and written. A quantized tile is dequantized once for
each tile of rows, which pays where experts have few rows: where they have many, a trial may prefer `grouped_mm`.

No two programs write the same element, so a result is the same from run to run.
"""

import triton
import triton.language as tl

from sennit.kernels.dequantize.triton_kernels import load_tile
from sennit.kernels.experts.triton_activation import gated, store_gradients


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    # Without "ieee", fp32 operands would be rounded to TF32.
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _own_tile(row_tiles: int, COLUMN_TILES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # Programs that run together take a block of eight tiles' rows, so that they find each other's operands in cache.
    program = tl.program_id(0)
    return tl.swizzle2d(program // COLUMN_TILES, program % COLUMN_TILES, row_tiles, COLUMN_TILES, 8)


@triton.jit
def _find_expert(bounds: tl.tensor, experts: int, tile: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert, and how many of that expert's tiles come before it. Past the last tile it gives `experts`."""
    expert = 0
    skipped = 0
    passed = 0
    for start in range(0, experts, 128):
        some = start + tl.arange(0, 128)
        lengths = tl.load(bounds + some + 1, some < experts, 0) - tl.load(bounds + some, some < experts, 0)
        tiles = tl.cdiv(lengths, ROWS)
        is_earlier = (some < experts) & (passed + tl.cumsum(tiles, 0) <= tile)
        expert += tl.sum(is_earlier.to(tl.int32), 0)
        skipped += tl.sum(tl.where(is_earlier, tiles, 0), 0)
        passed += tl.sum(tiles, 0)
    return expert, tile - skipped


@triton.jit
def _row_starts(source: tl.tensor, slots: tl.tensor, rows: tl.tensor, is_row: tl.tensor, LAYOUT: tl.constexpr) -> int:
    """LAYOUT is the source's stride and, if it has a row for each token and not for each slot, a token's choices."""
    if LAYOUT[1] is not None:
        rows = tl.load(slots + rows, is_row, 0).to(tl.int32) // LAYOUT[1]
    return source + rows.to(tl.int64) * LAYOUT[0]


@triton.jit
def _halves(tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tile.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=["experts"])
def matmul(
    source: tl.tensor,  # [count, INNER], or [tokens, INNER]
    stack: tl.tensor,  # [experts, INNER, WIDTH], or its codes
    scales: tl.tensor,  # They and `levels` are None unless the stack is quantized
    levels: tl.tensor,
    slots: tl.tensor,  # [count]
    bounds: tl.tensor,
    experts: int,
    result: tl.tensor,  # [count, WIDTH]. With "gradients", that of `preact`
    low_rank: tl.tensor,  # [count, RANK]. It and those below are None unless they are needed
    factor: tl.tensor,  # [experts, RANK, WIDTH]
    bias: tl.tensor,  # [experts, WIDTH]
    top_k_weights: tl.tensor,  # [tokens, k]
    weighted: tl.tensor,  # [count, WIDTH // 2], or WIDTH with "gradients": the activation times the routing weight
    preact: tl.tensor,  # [count, 2 * WIDTH]
    routing_terms: tl.tensor,  # [count, COLUMN_TILES], each tile's part of the routing weight's gradient
    EPILOGUE: tl.constexpr,  # None, "weighted bias", "activation" or "gradients"
    GATE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCKS_ALONG_INNER: tl.constexpr,  # Whether a quantized stack is stored as [WIDTH, INNER]
    LAYOUT: tl.constexpr,  # of `source`
    STRIDES: tl.constexpr,  # of `stack`
    FACTOR_STRIDES: tl.constexpr,
    RANK: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row times its expert's matrix, plus `low_rank @ factor`, plus the bias."""
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    HALF: tl.constexpr = COLUMNS // 2
    row_tile, column_tile = _own_tile(tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES)
    expert, earlier_tiles = _find_expert(bounds, experts, row_tile, ROWS)
    if expert >= experts:
        return
    first = tl.load(bounds + expert) + earlier_tiles * ROWS
    rows = tl.arange(0, ROWS)
    is_row = first + rows < tl.load(bounds + expert + 1)
    expert = expert.to(tl.int64)
    start = column_tile * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    is_column = columns < WIDTH
    if EPILOGUE == "activation":  # noqa: SIM102
        if not GATE[0]:
            # The left half of the tile takes gates, and the right half the columns that they open.
            units = column_tile * HALF + tl.arange(0, COLUMNS) % HALF
            columns = units + tl.arange(0, COLUMNS) // HALF * (WIDTH // 2)
            is_column = units < WIDTH // 2

    left = _row_starts(source, slots, first + rows, is_row, LAYOUT)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, INNER, DEPTH):
        terms = done + tl.arange(0, DEPTH)
        is_term = terms < INNER if INNER % DEPTH != 0 else tl.full((DEPTH,), 1, tl.int1)
        inputs = tl.load(left + terms[None, :], is_row[:, None] & is_term[None, :], 0)
        if FORMAT is None:
            right = stack + expert * STRIDES[0] + (terms[:, None] * STRIDES[1] + columns[None, :] * STRIDES[2])
            weights = tl.load(right, is_term[:, None] & is_column[None, :], 0)
        elif BLOCKS_ALONG_INNER:
            stored = load_tile(
                stack, scales, levels, FORMAT, expert, columns[:, None], is_column[:, None], done, INNER, COLUMNS, DEPTH
            )
            weights = tl.trans(stored.to(inputs.dtype))
        else:
            weights = load_tile(
                stack, scales, levels, FORMAT, expert, terms[:, None], is_term[:, None], start, WIDTH, DEPTH, COLUMNS
            ).to(inputs.dtype)
        total = _dot(inputs, weights, total)

    # From here on, offsets count from the tile's first row, so that they fit in 32 bits.
    first = first.to(tl.int64)
    rows = rows[:, None]
    is_row = is_row[:, None]
    columns = columns[None, :]
    is_column = is_column[None, :]
    if factor is not None:
        for done in range(0, RANK, 16):
            ranks = done + tl.arange(0, 16)
            thin = tl.load(
                low_rank + first * RANK + (rows * RANK + ranks[None, :]), is_row & (ranks < RANK)[None, :], 0
            )
            places = ranks[:, None] * FACTOR_STRIDES[1] + columns * FACTOR_STRIDES[2]
            wide = tl.load(factor + expert * FACTOR_STRIDES[0] + places, (ranks < RANK)[:, None] & is_column, 0)
            total = _dot(thin, wide, total)
    if EPILOGUE is not None:
        routing_weight = tl.load(top_k_weights + tl.load(slots + first + rows, is_row, 0), is_row, 0).to(tl.float32)
    if bias is not None:
        own_bias = tl.load(bias + expert * WIDTH + columns, is_column, 0).to(tl.float32)
        total += own_bias * routing_weight if EPILOGUE == "weighted bias" else own_bias

    if EPILOGUE == "gradients":
        preact += first * (2 * WIDTH)
        result += first * (2 * WIDTH)
        if weighted is not None:
            weighted += first * WIDTH
        # Half a tile at a time: with gates, slopes and three results, a whole one does not fit in the registers.
        former, latter = _halves(total, ROWS, COLUMNS)
        of_routing = store_gradients(
            former, routing_weight, preact, weighted, result, rows, is_row, start, GATE, WIDTH, ROWS, HALF
        )
        of_routing += store_gradients(
            latter, routing_weight, preact, weighted, result, rows, is_row, start + HALF, GATE, WIDTH, ROWS, HALF
        )
        tl.store(routing_terms + (first + rows) * COLUMN_TILES + column_tile, of_routing[:, None], is_row)
    else:
        rounded = total.to(result.dtype.element_ty)
        tl.store(result + first * WIDTH + (rows * WIDTH + columns), rounded, is_row & is_column)
        if EPILOGUE == "activation":
            # Backward will see the rounded values, so these are the ones to activate.
            if GATE[0]:
                gate, up = rounded.reshape(ROWS, HALF, 2).split()
            else:
                gate, up = _halves(rounded, ROWS, COLUMNS)
            value, _, _ = gated(gate, up, GATE)
            outputs = column_tile * HALF + tl.arange(0, HALF)[None, :]
            weighted += first * (WIDTH // 2)
            tl.store(
                weighted + (rows * (WIDTH // 2) + outputs), value * routing_weight, is_row & (outputs < WIDTH // 2)
            )


@triton.jit
def add_gradient(
    left: tl.tensor,  # [count, HEIGHT], or [tokens, HEIGHT]
    right: tl.tensor,  # [count, WIDTH], or [tokens, WIDTH]
    slots: tl.tensor,  # [count]
    bounds: tl.tensor,
    gradient: tl.tensor,  # [experts, HEIGHT, WIDTH]
    OVERWRITE: tl.constexpr,
    LEFT_LAYOUT: tl.constexpr,
    RIGHT_LAYOUT: tl.constexpr,
    STRIDES: tl.constexpr,  # of `gradient`
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds `left.T @ right`, over each expert's rows, to that expert's gradient. With no rows that is exact zeros."""
    expert = tl.program_id(1).to(tl.int64)
    row_tile, column_tile = _own_tile((HEIGHT + ROWS - 1) // ROWS, (WIDTH + COLUMNS - 1) // COLUMNS)
    rows = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end = tl.load(bounds + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(bounds + expert), end, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        is_term = terms < end
        lefts = _row_starts(left, slots, terms, is_term, LEFT_LAYOUT)[None, :] + rows
        rights = _row_starts(right, slots, terms, is_term, RIGHT_LAYOUT)[:, None] + columns
        lefts = tl.load(lefts, (rows < HEIGHT) & is_term[None, :], 0)
        rights = tl.load(rights, is_term[:, None] & (columns < WIDTH), 0)
        total = _dot(lefts, rights, total)
    own = gradient + expert * STRIDES[0] + (rows * STRIDES[1] + columns * STRIDES[2])
    inside = (rows < HEIGHT) & (columns < WIDTH)
    if not OVERWRITE:
        total += tl.load(own, inside, 0).to(tl.float32)
    tl.store(own, total, inside)
