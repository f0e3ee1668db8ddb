"""RMS normalisation in one pass forward and one backward, where a stock module takes about twenty."""

from typing import Any

import torch
from torch import Tensor

from sennit.kernels.cpu import native
from sennit.kernels.norm.reference import differentiable_gradients

RUN = 128
"""Rows whose terms of the weight's gradient are added one after another. Longer runs would lose digits."""


class NativeRMSNorm(torch.autograd.Function):
    """`weight` is fp32, whatever the input's type."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows = input.contiguous()
        width = len(weight)
        output = torch.empty_like(rows)
        scales = weight.new_empty(rows.numel() // width)
        read = rows, weight.contiguous(), weight.new_full((), epsilon)
        native.call("rms_norm", rows.dtype, len(scales), width, *read, output, scales)
        ctx.save_for_backward(input, weight, scales)
        ctx.epsilon = epsilon
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, scales = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_gradients(input, weight, ctx.epsilon, 0.0, grad_output), None
        grad_input = input.new_empty(input.shape)
        by_run = weight.new_zeros(-(-len(scales) // RUN), len(weight))
        read = (each.contiguous() for each in (input, weight, scales, grad_output))
        native.call("rms_norm_backward", input.dtype, len(scales), len(weight), RUN, *read, grad_input, by_run)
        return grad_input, by_run.sum(0), None
