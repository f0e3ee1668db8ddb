"""A dispatcher takes one MoE layer's tokens to their experts, wherever those are, and brings the results back.

To add one, write a `Dispatcher` in a file here, and return it from `choose_dispatcher`.
"""

import torch
from torch import Tensor

from sennit.parallel.expert.dispatchers.all_to_all import AllToAll
from sennit.parallel.expert.dispatchers.cpu import OwnTokensStay
from sennit.parallel.expert.dispatchers.protocol import Dispatcher, LocalExperts, RoutedTokens


def choose_dispatcher(experts: LocalExperts, device: torch.device) -> Dispatcher:
    """All ranks call it together, once for each layer. So a dispatcher may set up buffers, or refuse a placement."""
    if experts.group.size == 1:
        return _run_here
    return OwnTokensStay() if device.type == "cpu" else AllToAll()


def _run_here(tokens: RoutedTokens, experts: LocalExperts) -> Tensor:
    return experts.run(tokens.hidden, tokens.top_k_index, tokens.top_k_weights, None, tokens.needs_output)
