"""Matmuls, with a way round two slow paths that `torch.mm` takes on CPUs.

In fp32 it takes MKL, which leaves AVX-512 unused on AMD's processors, at half the speed of oneDNN. On Intel's it is
the faster of the two. In a 16-bit type that the processor has no instructions for, it takes a plain loop, at a tenth of
the speed of fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.core.torch_private import cpu_multiplies, onednn_linear, view_without_alias

IS_INTEL = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and not IS_INTEL
)
ROW_STEP = 16
WIDENED_ELEMENTS = 2**21
LEAST_WEIGHT = 2**14
"""With fewer elements in a weight, the call costs more than it saves."""


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.shape[-2:].numel() >= LEAST_WEIGHT


def common_rows(rows: int, stack: Tensor) -> int:
    """How far to fill up an expert's rows. oneDNN builds a kernel for each new shape, and keeps it at about 1 MB."""
    if stack.dtype == torch.bfloat16 and _is_plain(stack) and not _is_widened(stack):
        # In bf16 every matmul goes there, an adapter's thin ones too, so the steps grow with the rows.
        step = max(ROW_STEP, 2 ** rows.bit_length() // 16)
    else:
        step = ROW_STEP if is_tuned(stack) and rows > ROW_STEP else 1
    return -(-rows // step) * step


def is_tuned(weight: Tensor) -> bool:
    """Whether fp32 matmuls with this matrix, or each of this stack, go to oneDNN."""
    return HAS_ONEDNN and weight.dtype == torch.float32 and _is_plain(weight) and bool(torch.backends.mkldnn.enabled)


def _is_widened(weight: Tensor) -> bool:
    return _is_plain(weight) and not cpu_multiplies(weight.dtype)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not is_tuned(right) or len(left) < ROW_STEP:
        return False
    # On a matrix with gaps between its rows, oneDNN falls back to a loop that is a thousand times slower.
    return all(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in (left, right))


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, outside autograd."""
    if _suits_onednn(left, right):
        return onednn_linear(left, right.T)
    return _widened_matmul(left, right) if _is_widened(right) else left @ right


def _widened_matmul(left: Tensor, right: Tensor) -> Tensor:
    """In fp32, and rounded once. It goes in slabs along the longer side, since a whole head in fp32 takes gigabytes."""
    length = max(256, WIDENED_ELEMENTS // min(right.shape))
    if len(right) > max(length, right.shape[1]):
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
        for columns, slab in zip(left.split(length, dim=1), right.split(length), strict=True):
            columns = columns.float()
            slab = slab.float()
            if _suits_onednn(columns, slab):
                total.add_(matmul(columns, slab))
            else:
                total.addmm_(columns, slab)
        return total.to(left.dtype)
    wide = left.float()
    result = left.new_empty(len(left), right.shape[1])
    room = torch.empty_like(right[:, :length], dtype=torch.float32)
    for slab, columns in zip(right.split(length, dim=1), result.split(length, dim=1), strict=True):
        columns.copy_(matmul(wide, room[:, : slab.shape[1]].copy_(slab)))
    return result


def has_faster_way(left: Tensor, right: Tensor) -> bool:
    """Whether `matmul` does anything but call PyTorch's."""
    return _suits_onednn(left, right) or _is_widened(right)


def tuned_linear(module: Any, input: Tensor) -> Tensor:
    """`nn.Linear.forward`, on these matmuls."""
    weight = module.weight
    bias = module.bias
    is_plain = type(input) is Tensor and input.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if not (is_plain and (is_tuned(weight) or _is_widened(weight))):
        return F.linear(input, weight, bias)
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), weight)
    # As in `matmul`, the result is no view: FSDP would lose its hook on one that the model then changed in place.
    output = view_without_alias(rows, (*input.shape[:-1], len(weight)))
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # A frozen layer has no use for its input.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return matmul(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        # A model that differentiates its own gradients needs matmuls that autograd knows.
        mm = torch.mm if torch.is_grad_enabled() else matmul
        grad_input = mm(grad_output, weight) if ctx.needs_input_grad[0] else None
        return grad_input, mm(grad_output.T, rows) if ctx.needs_input_grad[1] else None
