"""A dispatcher takes one MoE layer's tokens to their experts, wherever those are, and brings the results back.

To add one, write a `Dispatcher` in a file here, and return it from `choose_dispatcher`.
"""

from torch import Tensor

from sennit.parallel.expert.dispatchers.all_to_all import AllToAll
from sennit.parallel.expert.dispatchers.cpu import OwnTokensStay
from sennit.parallel.expert.dispatchers.protocol import Dispatcher, LocalExperts, RoutedTokens


def choose_dispatcher(tokens: RoutedTokens, experts: LocalExperts) -> Dispatcher:
    """Every rank of the group must come to the same choice."""
    if experts.group.size == 1:
        return _run_here
    if tokens.hidden.is_cpu and experts.can_run_in_parts():
        return OwnTokensStay()
    return AllToAll()


def _run_here(tokens: RoutedTokens, experts: LocalExperts) -> Tensor:
    return experts.run(tokens.hidden, tokens.top_k_index, tokens.top_k_weights, None, tokens.needs_output)
