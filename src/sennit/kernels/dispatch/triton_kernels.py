"""A dispatch's rows in Triton: one kernel plans them, one writes the whole message, and one sums what comes back.

The host has just waited for the all-to-all's sizes, so the GPU stands idle until these have been launched. Here the
number of launches is therefore time lost, and PyTorch's operators take about twenty.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.dispatch.rows import Itinerary, Message, Rows, slot_type
from sennit.kernels.triton_rows import WITH_FMA, gather_rows, grid_of, own_rows, sum_rows, tiling, with_dense_rows

CHOICES_AT_ONCE = 2048


class TritonRows(Rows):
    def plan(self, homes: Tensor, sent_to: list[int], no_slot: int) -> Itinerary:
        tokens, k, _ = homes.shape
        first_rows = torch.tensor([0, *itertools.accumulate(sent_to)], device="cpu").to(homes.device, non_blocking=True)
        sent = homes.new_empty(sum(sent_to), dtype=torch.int32)
        slots = homes.new_empty(sum(sent_to), k, dtype=slot_type(no_slot))
        places = homes.new_empty(tokens, k, dtype=torch.int32)
        wide = triton.next_power_of_2(k)
        sizes = tokens, no_slot, k, wide, max(1, CHOICES_AT_ONCE // wide)
        grid = (len(sent_to) + 1,)
        _plan[grid](homes.contiguous(), first_rows, sent, slots, places, *sizes, num_warps=8, **WITH_FMA)
        return Itinerary(tokens, sent_to, sent, slots, places)

    def pack(self, hidden: Tensor, top_k_weights: Tensor, itinerary: Itinerary) -> Tensor:
        hidden = with_dense_rows(hidden)
        message = Message.for_columns([hidden, top_k_weights, itinerary.slots])
        (count, k) = itinerary.slots.shape
        width = hidden.shape[1]
        buffer = hidden.new_empty(count, message.width, dtype=torch.uint8)
        tensors = hidden, top_k_weights.contiguous(), itinerary.slots, itinerary.sent, buffer
        layout = (*message.starts, message.width), hidden.stride(0), k, triton.next_power_of_2(k), width
        _pack[grid_of(count, width)](*tensors, count, *layout, **tiling(width))
        return buffer

    def gather(self, by_token: Tensor, itinerary: Itinerary) -> Tensor:
        return gather_rows(by_token, itinerary.sent)

    def sum_by_token(self, rows: Tensor, itinerary: Itinerary) -> Tensor:
        assert itinerary.places is not None
        return sum_rows(rows, itinerary.places)


@triton.jit(do_not_specialize=["tokens", "no_slot"], do_not_specialize_on_alignment=["homes"])
def _plan(
    homes: tl.tensor,  # [tokens, K, 2]
    first_rows: tl.tensor,  # [ranks + 1]
    sent: tl.tensor,  # [rows]
    slots: tl.tensor,  # [rows, K]
    places: tl.tensor,  # [tokens, K]
    tokens: int,
    no_slot: int,
    K: tl.constexpr,
    WIDE: tl.constexpr,  # a power of two, at least K
    BLOCK: tl.constexpr,
) -> None:
    """A program numbers the rows for one rank. The last has the choices that go to no rank."""
    rank = tl.program_id(0)
    is_rank = rank < tl.num_programs(0) - 1
    choices = tl.arange(0, WIDE)[None, :]
    next_row = tl.load(first_rows + rank).to(tl.int32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        place = token[:, None] * K + choices
        inside = (token < tokens)[:, None] & (choices < K)
        is_mine = tl.load(homes + 2 * place, inside, -1) == rank
        first_choice = tl.min(tl.where(is_mine, choices, WIDE), 1)
        leaves = first_choice < tl.where(is_rank, WIDE, 0)
        row = next_row + tl.cumsum(leaves.to(tl.int32), 0) - 1
        next_row += tl.sum(leaves.to(tl.int32), 0)
        tl.store(sent + row, token, leaves)
        slot = tl.where(is_mine, tl.load(homes + 2 * place + 1, inside, 0), no_slot)
        tl.store(slots + row[:, None] * K + choices, slot, leaves[:, None] & (choices < K))
        is_first = leaves[:, None] & (choices == first_choice[:, None])
        tl.store(places + place, tl.where(is_first, row[:, None], -1), is_mine)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["top_k_weights"])
def _pack(
    hidden: tl.tensor,  # [tokens, WIDTH]
    top_k_weights: tl.tensor,  # [tokens, K]
    slots: tl.tensor,  # [count, K]
    sent: tl.tensor,  # [count]
    buffer: tl.tensor,  # [count, bytes]
    count: int,
    BYTES: tl.constexpr,  # where each of the three columns starts, and the width of a row
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    WIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_rows(ROWS)
    token = tl.load(sent + rows, rows < count, 0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    _put(buffer, BYTES[0], BYTES[3], rows, columns, tl.load(hidden + token * STRIDE + columns, inside), inside)
    if tl.program_id(1) == 0:
        choices = tl.arange(0, WIDE)[None, :]
        exists = (rows < count) & (choices < K)
        _put(buffer, BYTES[1], BYTES[3], rows, choices, tl.load(top_k_weights + token * K + choices, exists), exists)
        _put(buffer, BYTES[2], BYTES[3], rows, choices, tl.load(slots + rows * K + choices, exists), exists)


@triton.jit
def _put(
    buffer: tl.tensor,
    START: tl.constexpr,
    BYTES: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
) -> None:
    SIZE: tl.constexpr = values.dtype.primitive_bitwidth // 8
    typed = buffer.to(tl.pointer_type(values.dtype))
    tl.store(typed + rows * (BYTES // SIZE) + (START // SIZE + columns), values, inside)
