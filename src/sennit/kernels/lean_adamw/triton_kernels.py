"""`LeanAdamW`'s update in one pass, with the bits of the reference, whose forty operators each take a pass."""

import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.lean_adamw.step import Rates

BLOCK = 1024


def triton_step(rates: Rates, row_keys: Tensor, column_keys: Tensor, *tensors: Tensor) -> None:
    """Called as `lean_adamw_step` is."""
    total = tensors[0].numel()
    gradients, means, squares, weights, *remainders = tensors
    # What is read and then written is passed as source and as target.
    state = means, squares, weights, remainders[0] if remainders else None
    launch = _step[(triton.cdiv(total, BLOCK),)]
    keys = row_keys, column_keys
    # A fused multiply-add would round once where the reference rounds twice.
    launch(gradients, state, state, *keys, total, len(column_keys), *map(float, rates), BLOCK, enable_fp_fusion=False)


@triton.jit
def _rounded_by(noise: tl.tensor, exact: tl.tensor) -> tl.tensor:
    return ((exact.to(tl.int32, bitcast=True) + (noise & 0xFFFF)) >> 16).to(tl.int16)


@triton.jit
def _as_bits(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int16))


@triton.jit
def _load_upper_half(pointer: tl.tensor, own: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(_as_bits(pointer) + own, inside, 0).to(tl.int32) << 16


@triton.jit
def _step(
    gradients: tl.tensor,  # [total] in fp32
    before: tl.tuple,  # The two moments in bf16, the weights, and the remainders or None
    after: tl.tuple,
    row_keys: tl.tensor,
    column_keys: tl.tensor,  # [width]
    total: int,
    width: int,
    beta1: float,
    rest1: float,
    beta2: float,
    rest2: float,
    correction: float,
    epsilon: float,
    decay: float,
    step_size: float,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    own = start + tl.arange(0, BLOCK)
    inside = own < total
    # Only one division is in 64 bits, which a GPU has no instruction for.
    in_row = (start % width).to(tl.int32) + tl.arange(0, BLOCK)
    noise = tl.load(row_keys + start // width + in_row // width, inside, 0) + tl.load(column_keys + in_row % width)
    for round in tl.static_range(3):
        noise *= 0x297A2D39 if round == 1 else 0x2C1B3C6D
        noise ^= (noise >> 16) & 0xFFFF

    gradient = tl.load(gradients + own, inside, 0)
    mean = _load_upper_half(before[0], own, inside).to(tl.float32, bitcast=True) * beta1 + gradient * rest1
    square = _load_upper_half(before[1], own, inside).to(tl.float32, bitcast=True) * beta2 + gradient * gradient * rest2
    tl.store(_as_bits(after[0]) + own, _rounded_by(noise, mean), inside)
    tl.store(_as_bits(after[1]) + own, _rounded_by(noise >> 16, square), inside)
    change = tl.div_rn(mean, tl.sqrt_rn(square) * correction + epsilon) * step_size

    if before[3] is None:
        tl.store(after[2] + own, tl.load(before[2] + own, inside, 0) * decay - change, inside)
    else:
        bits = _load_upper_half(before[2], own, inside) + tl.load(before[3] + own, inside, 0).to(tl.int32)
        bits = (bits.to(tl.float32, bitcast=True) * decay - change).to(tl.int32, bitcast=True)
        tl.store(_as_bits(after[2]) + own, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(after[3] + own, bits.to(tl.int16), inside)
