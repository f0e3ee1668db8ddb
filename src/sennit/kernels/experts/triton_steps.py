"""The steps between `grouped_mm`'s GEMMs, on Triton's kernels. Each takes one pass over memory."""

import torch
from torch import Tensor

from sennit.kernels.experts import triton_activation
from sennit.kernels.experts.steps import Steps
from sennit.kernels.triton_rows import gather_rows, grid_of, sum_rows, tiling


class TritonSteps(Steps):
    def gather(self, source: Tensor, tokens: Tensor) -> Tensor:
        return gather_rows(source, tokens)

    def combine(self, rows: Tensor, places: Tensor) -> Tensor:
        return sum_rows(rows, places)

    def activate(self, preact: Tensor, routing_weights: Tensor) -> Tensor:
        if (gate := self.activation.gate) is None:
            return super().activate(preact, routing_weights)
        count = len(preact)
        width = preact.shape[1] // 2
        weighted = preact.new_empty(count, width)
        launch = triton_activation.activate[grid_of(count, width)]
        launch(preact.contiguous(), routing_weights.contiguous(), weighted, count, tuple(gate), width, **tiling(width))
        return weighted

    def activate_backward(
        self, preact: Tensor, routing_weights: Tensor, grad_weighted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (gate := self.activation.gate) is None:
            return super().activate_backward(preact, routing_weights, grad_weighted)
        count, width = grad_weighted.shape
        inputs = (tensor.contiguous() for tensor in (preact, routing_weights, grad_weighted))
        weighted = preact.new_empty(count, width)
        grad_preact = preact.new_empty(preact.shape)
        grad_routing = preact.new_empty(count, dtype=torch.float32)
        launch = triton_activation.activate_backward[grid_of(count, width)[:1]]
        launch(*inputs, weighted, grad_preact, grad_routing, count, tuple(gate), width, **tiling(width))
        return weighted, grad_preact, grad_routing
