"""The steps between one expert's matmuls: in PyTorch's operators, or fused in C."""

import torch
from torch import Tensor

from sennit.kernels.cpu import native
from sennit.kernels.experts.activation import Activation, GatedSilu
from sennit.kernels.experts.steps import Steps


def steps_for(activation: Activation, *tensors: Tensor) -> "LoopSteps":
    return (NativeSteps if native.takes(*tensors) else LoopSteps)(activation)


class LoopSteps(Steps):
    def scatter_add(self, total: Tensor, tokens: Tensor, rows: Tensor) -> None:
        """`total` is fp32. Rows past the last of `tokens` are left out."""
        total.index_add_(0, tokens, rows[: len(tokens)].float())


class NativeSteps(LoopSteps):
    """All tensors are results of matmuls or runs of the routes, and so contiguous."""

    def scatter_add(self, total: Tensor, tokens: Tensor, rows: Tensor) -> None:
        native.call("scatter_add", rows.dtype, len(tokens), total.shape[1], total, tokens, rows)

    def activate(self, preact: Tensor, routing_weights: Tensor) -> Tensor:
        if not isinstance(self.activation, GatedSilu):
            return super().activate(preact, routing_weights)
        weighted = preact.new_empty(len(preact), preact.shape[1] // 2)
        native.call("gated_silu", preact.dtype, *weighted.shape, preact, routing_weights, weighted)
        return weighted

    def activate_backward(
        self, preact: Tensor, routing_weights: Tensor, grad_weighted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(self.activation, GatedSilu):
            return super().activate_backward(preact, routing_weights, grad_weighted)
        results = grad_weighted, torch.empty_like(preact), preact.new_empty(len(preact), dtype=torch.float32)
        native.call("gated_silu_backward", preact.dtype, *grad_weighted.shape, preact, routing_weights, *results)
        return results
