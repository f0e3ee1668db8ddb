"""The steps between the grouped matmuls, in PyTorch's own operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.experts.activation import Activation


class Steps:
    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def gather(self, source: Tensor, tokens: Tensor) -> Tensor:
        return source.index_select(0, tokens)

    def combine(self, rows: Tensor, places: Tensor) -> Tensor:
        """Sums each token's rows, whose numbers are in `places` [tokens, k], with -1 for none.

        It gathers. Atomic adds would give another sum, and so other routes, on recomputation.
        """
        return F.embedding_bag(places.clamp(min=0), rows, mode="sum", per_sample_weights=(places >= 0).to(rows.dtype))

    def activate(self, preact: Tensor, routing_weights: Tensor) -> Tensor:
        """The activation, times the routing weights [routed, 1]."""
        return self.activation(preact).mul_(routing_weights)

    def activate_backward(
        self, preact: Tensor, routing_weights: Tensor, grad_weighted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What `activate` gave, and the gradients of `preact` and of `routing_weights` ([routed], fp32).

        It overwrites `grad_weighted`.
        """
        activated, pullback = self.activation.with_pullback(preact)
        grad_routing = (grad_weighted * activated).sum(1, dtype=torch.float32)
        return activated * routing_weights, pullback(grad_weighted.mul_(routing_weights)), grad_routing
