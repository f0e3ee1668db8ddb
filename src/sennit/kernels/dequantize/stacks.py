"""Ways to dequantize a whole stack for `grouped_mm`, besides Triton's. None makes the host wait."""

import torch
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantFormat, QuantizedStack

CHUNK_ELEMENTS = 2**25
"""PyTorch's operators need 9 bytes for each weight that they work on, so they take about this many at a time."""


def with_torch(stack: QuantizedStack) -> Tensor:
    quant_format = stack.quant_format
    result = torch.empty(
        len(stack), quant_format.rows, quant_format.columns, dtype=stack.dtype, device=stack.experts.device
    )
    count = max(1, CHUNK_ELEMENTS // (quant_format.rows * quant_format.columns))
    for values, experts in zip(result.split(count), stack.experts.split(count), strict=True):
        values.copy_(quant_format.reference_dequantize(*quant_format.parts(experts)))
    return result.mT if quant_format.transposed else result


def suits_bitsandbytes(quant_format: QuantFormat) -> bool:
    return quant_format.format == "nf4" and quant_format.columns % quant_format.block == 0


def with_bitsandbytes(stack: QuantizedStack) -> Tensor:
    import bitsandbytes  # noqa: F401  It is optional, and importing it registers its operators.

    quant_format = stack.quant_format
    codes, scales = quant_format.parts(stack.experts)
    flat = codes.reshape(-1, 1).contiguous(), scales.flatten().contiguous()
    shape = len(stack), quant_format.rows, quant_format.columns
    result = torch.ops.bitsandbytes.dequantize_4bit(*flat, quant_format.block, "nf4", shape, stack.dtype)
    return result.mT if quant_format.transposed else result
