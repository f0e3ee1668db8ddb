"""The dispatcher of CPU ranks, where an all-to-all costs a copy of all that it is given.

Tokens that have chosen this rank's own experts are not sent. Half of those experts work on them while the others'
tokens travel out, and the other half while the results travel back.
"""

from torch import Tensor

from sennit.core.replay import remembered
from sennit.core.torch_private import is_in_backward
from sennit.parallel.expert.dispatchers.all_to_all import AllToAll
from sennit.parallel.expert.dispatchers.exchange import Exchange
from sennit.parallel.expert.dispatchers.protocol import LocalExperts, RoutedTokens


class OwnTokensStay:
    def __call__(self, tokens: RoutedTokens, experts: LocalExperts) -> Tensor:
        if not (tokens.hidden.is_cpu and experts.can_run_in_parts()):
            return AllToAll()(tokens, experts)
        exchange, own_slots = remembered(lambda: _plan(tokens, experts))
        first_half = len(experts.placement.held[experts.group.index]) // 2

        def run_own(is_second_half: bool) -> Tensor:
            slots = own_slots.masked_fill((own_slots >= first_half) != is_second_half, experts.placement.experts)
            return experts.run(tokens.hidden, slots, tokens.top_k_weights, None, tokens.needs_output)

        arrival = exchange.dispatch(tokens.hidden, tokens.top_k_weights)
        first = run_own(False)
        hidden, weights, slots = arrival()
        result = experts.run(hidden, slots, weights, exchange.routed, tokens.needs_output)
        # A checkpoint stops its second run at the last tensor that backward needs, and would strand an exchange.
        returned = None if is_in_backward() else exchange.combine(result)
        second = run_own(True)
        if not tokens.needs_output:
            return result
        (output,) = (returned or exchange.combine(result))()
        return output + (first + second)


def _plan(tokens: RoutedTokens, experts: LocalExperts) -> tuple[Exchange, Tensor]:
    """The exchange of the choices that leave, and the slots of those that stay: [tokens, k]."""
    group = experts.group
    homes = experts.placement.locate(tokens.top_k_index)  # [tokens, k, 2]: the rank and the slot
    stays = homes[..., 0] == group.index
    own_slots = homes[..., 1].masked_fill(~stays, experts.placement.experts)
    homes[..., 0].masked_fill_(stays, group.size)
    (exchange,) = Exchange.plan(homes, experts.placement.experts, group, experts.rows)
    return exchange, own_slots
