"""Matrix products. In fp32 on a CPU with AVX-512 they go to oneDNN.

`torch.mm` takes MKL there, which leaves AVX-512 unused on AMD's processors and so runs at half the speed.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
ROW_STEP = 16
"""oneDNN builds and keeps a kernel for each shape, so an expert's rows are filled up to a multiple of this."""
LEAST_WEIGHT = 2**14
"""With fewer elements in a weight, the call costs more than it saves."""


def is_tuned(weight: Tensor) -> bool:
    """Whether products with this matrix, or each of this stack, gain from rows in multiples of `ROW_STEP`."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return HAS_ONEDNN and is_plain and weight.shape[-2:].numel() >= LEAST_WEIGHT and torch.backends.mkldnn.enabled


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    # On a matrix with gaps between its rows, oneDNN falls back to a loop that is a thousand times slower.
    is_dense = all(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in (left, right))
    return is_dense and len(left) >= ROW_STEP and is_tuned(right)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, outside autograd."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """Adds `left @ right` to `total`, which may have more digits. With `overwrite` its old contents are not read."""
    if left.dtype == total.dtype and not _suits_onednn(left, right):
        total.addmm_(left, right, beta=int(not overwrite))
    else:
        (Tensor.copy_ if overwrite else Tensor.add_)(total, multiply(left, right))


def tune_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module.forward, "__func__", None) is nn.Linear.forward:
            module.forward = partial(_forward, module)


def _forward(module: Any, input: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    is_plain = type(input) is Tensor and input.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if not (is_plain and is_tuned(weight)):
        return F.linear(input, weight, bias)
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), weight)
    # As in `matmul`, the result is no view: FSDP would lose its hook on one that the model then changed in place.
    output = torch.ops.aten._unsafe_view(rows, (*input.shape[:-1], len(weight)))
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # A frozen layer has no use for its input.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return multiply(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, to_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        # A model that differentiates its own gradients needs products that autograd knows.
        times = torch.mm if torch.is_grad_enabled() else multiply
        to_rows = times(to_output, weight) if ctx.needs_input_grad[0] else None
        return to_rows, times(to_output.T, rows) if ctx.needs_input_grad[1] else None
