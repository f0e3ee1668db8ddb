"""What a dispatcher is given, and what it must do."""

from typing import NamedTuple, Protocol

from torch import Tensor

from sennit.core.world import Group
from sennit.kernels.dispatch.rows import Rows
from sennit.kernels.experts.main_grad import MainGrad
from sennit.parallel.expert.placement import Placement


class RoutedTokens(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    top_k_index: Tensor  # [tokens, k]; the number of experts, or more, means no expert
    top_k_weights: Tensor  # [tokens, k]
    needs_output: bool
    """False in a block's second run under activation checkpointing, if backward never reads the result."""


class LocalExperts(Protocol):
    """The experts of one layer that this rank holds."""

    group: Group
    """The ranks that together hold all of the layer's experts."""
    placement: Placement

    @property
    def rows(self) -> Rows:
        """The kernel that packs tokens into messages, and sums what comes back."""

    @property
    def main_grads(self) -> list[MainGrad]:
        """The buffers that the experts' weight gradients are summed into, if they have any."""

    @property
    def adds_gradients_in_gemm(self) -> bool: ...

    def can_run_in_parts(self) -> bool:
        """Whether two calls of `run`, on half of the tokens each, cost about as much as one on all."""

    def run(self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool) -> Tensor:
        """Each row's weighted sum over the experts at its `slots` here. `routed` counts those, if the host knows."""


class Dispatcher(Protocol):
    def __call__(self, tokens: RoutedTokens, experts: LocalExperts) -> Tensor:
        """[tokens, hidden]: each token's weighted sum over its experts, with gradients. A collective of `group`.

        A rank with no token, or no expert, must still join every exchange, in forward and in backward. Whatever
        needs a host synchronization goes through `remembered`, so that a recomputed block does not wait again.

        That second run is stopped at the last tensor that backward needs. So when `is_in_backward()`, the combine must
        not start before the experts have ended. Without `needs_output`, any of the experts' results may be returned.
        """
