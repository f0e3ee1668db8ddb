"""Ways to dequantize a whole stack for `grouped_mm`, besides Triton's. None makes the host wait."""

import torch
from torch import Tensor

from sennit.kernels.packing import PackedStack, Packing

CHUNK_ELEMENTS = 2**25
"""PyTorch's operators need 9 bytes for each weight that they work on, so they take about this many at a time."""


def with_torch(stack: PackedStack) -> Tensor:
    packing = stack.packing
    result = torch.empty(len(stack), packing.rows, packing.columns, dtype=stack.dtype, device=stack.experts.device)
    count = max(1, CHUNK_ELEMENTS // (packing.rows * packing.columns))
    for values, experts in zip(result.split(count), stack.experts.split(count), strict=True):
        values.copy_(packing.reference_unpack(*packing.parts(experts)))
    return result.mT if packing.transposed else result


def suits_bitsandbytes(packing: Packing) -> bool:
    return packing.format == "nf4" and packing.columns % packing.block == 0


def with_bitsandbytes(stack: PackedStack) -> Tensor:
    import bitsandbytes  # noqa: F401  It is optional, and importing it registers its operators.

    packing = stack.packing
    codes, scales = packing.parts(stack.experts)
    flat = codes.reshape(-1, 1).contiguous(), scales.flatten().contiguous()
    shape = len(stack), packing.rows, packing.columns
    result = torch.ops.bitsandbytes.dequantize_4bit(*flat, packing.block, "nf4", shape, stack.dtype)
    return result.mT if packing.transposed else result
