"""Dequantizes a tile of a matrix in registers: for a grouped GEMM to use at once, or to write a whole stack out.

PyTorch's operators go through indices and fp32, and move 34 bytes for each weight. This moves the codes and the result.
Like every other path it multiplies in fp32 and rounds once, so all give the same bits.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantizedStack, nibble_values
from sennit.kernels.triton_rows import WITH_FMA

ROWS = 16
COLUMNS = 128


def operands_of(stack: QuantizedStack, tile_columns: int) -> tuple[Tensor, Tensor, Tensor | None, tuple[Any, ...]]:
    """The codes, the scales, NF4's levels, and the FORMAT that `load_tile` takes for tiles of this many columns."""
    quant_format = stack.quant_format
    codes, scales = quant_format.parts(stack.experts)
    if quant_format.scale_type == "float8_e8m0fnu":
        scales = scales.view(torch.uint8)
    levels = nibble_values("nf4", codes.device) if quant_format.format == "nf4" else None
    block = min(quant_format.block, triton.next_power_of_2(max(quant_format.columns, tile_columns)))
    sharing = math.gcd(block, tile_columns)
    return codes, scales, levels, (quant_format.format, block, sharing, codes.stride(0), scales.stride(0))


def dequantize(stack: QuantizedStack) -> Tensor:
    """`stack[:]`"""
    height = stack.quant_format.rows
    width = stack.quant_format.columns
    result = torch.empty(len(stack), height * width, dtype=stack.dtype, device=stack.experts.device)
    grid = triton.cdiv(height, ROWS), triton.cdiv(width, COLUMNS), len(stack)
    _dequantize[grid](result, *operands_of(stack, COLUMNS), height, width, ROWS, COLUMNS, **WITH_FMA)
    result = result.view(len(stack), height, width)
    return result.mT if stack.quant_format.transposed else result


@triton.jit
def load_tile(
    codes: tl.tensor,  # [experts, rows, bytes]
    scales: tl.tensor,  # [experts, rows, blocks]
    levels: tl.tensor,  # [16], or None
    FORMAT: tl.constexpr,
    expert: tl.tensor,
    rows: tl.tensor,  # [ROWS, 1]
    is_row: tl.tensor,  # [ROWS, 1]
    start: int,  # The first column, a multiple of COLUMNS
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] in fp32, with zeros outside the matrix."""
    NAME: tl.constexpr = FORMAT[0]
    BLOCK: tl.constexpr = FORMAT[1]
    SHARING: tl.constexpr = FORMAT[2]  # Neighbours in the tile that are sure to have the same scale.
    codes += expert * FORMAT[3]
    scales += expert * FORMAT[4]
    if NAME == "int8" or NAME == "fp8":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        numbers = _decode(tl.load(codes + rows * WIDTH + columns, is_row & (columns < WIDTH), 0), levels, NAME)
    else:
        BYTES: tl.constexpr = (WIDTH + 1) // 2
        places = start // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = tl.load(codes + rows * BYTES + places, is_row & (places < BYTES), 0)
        low = _decode(pairs & 15, levels, NAME)
        high = _decode(pairs >> 4, levels, NAME)
        numbers = tl.interleave(high, low) if NAME == "nf4" else tl.interleave(low, high)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    firsts = start + tl.arange(0, COLUMNS // SHARING)[None, :] * SHARING
    scale = tl.load(scales + rows * BLOCKS + firsts // BLOCK, is_row & (firsts < WIDTH), 0)
    if scale.dtype == tl.uint8:
        # In e8m0 a byte is an exponent. The least has no normal fp32 number, and the greatest stands for NaN.
        bits = scale.to(tl.int32) << 23
        scale = tl.where((scale == 0) | (scale == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)
    by_scale = numbers.reshape(ROWS, COLUMNS // SHARING, SHARING) * scale.to(tl.float32)[:, :, None]
    values = by_scale.reshape(ROWS, COLUMNS)
    if WIDTH % COLUMNS != 0:
        values = tl.where(start + tl.arange(0, COLUMNS)[None, :] < WIDTH, values, 0)
    return values


@triton.jit
def _decode(code: tl.tensor, levels: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The small floats are placed in the bits of an fp16 and scaled, which needs no instruction of a newer card."""
    if NAME == "nf4":
        number = tl.load(levels + code.to(tl.int32))
    elif NAME == "int4":
        number = code.to(tl.float32) - 8
    elif NAME == "int8":
        number = code.to(tl.int8, bitcast=True).to(tl.float32)
    elif NAME == "mxfp4":
        wide = code.to(tl.uint16)
        number = (((wide & 7) << 9) | ((wide & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    else:
        wide = code.to(tl.uint16)
        bits = tl.where((wide & 127) == 127, 0x7E00, ((wide & 127) << 7) | ((wide & 128) << 8)).to(tl.uint16)
        number = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return number


@triton.jit
def _dequantize(
    result: tl.tensor,  # [experts, HEIGHT * WIDTH]
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(1) * COLUMNS
    values = load_tile(codes, scales, levels, FORMAT, expert, rows, rows < HEIGHT, start, WIDTH, ROWS, COLUMNS)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(result + expert * (HEIGHT * WIDTH) + (rows * WIDTH + columns), values, (rows < HEIGHT) & (columns < WIDTH))
