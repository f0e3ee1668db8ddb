"""The steps between the grouped products, in PyTorch's own operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.parts import Activation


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

    def activate(self, first: Tensor, shares: Tensor) -> Tensor:
        """The activation, times the routing weights [routed, 1]."""
        return self.activation(first).mul_(shares)

    def activate_backward(self, first: Tensor, shares: Tensor, to_weighted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `activate` gave, and the gradients of `first` and of `shares` ([routed], fp32). Spoils `to_weighted`."""
        activated, pullback = self.activation.with_pullback(first)
        to_shares = (to_weighted * activated).sum(1, dtype=torch.float32)
        return activated * shares, pullback(to_weighted.mul_(shares)), to_shares
