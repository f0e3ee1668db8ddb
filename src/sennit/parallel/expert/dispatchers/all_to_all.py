"""The usual dispatcher: an all-to-all to the experts' ranks, the experts, and an all-to-all back.

On a GPU the tokens go in two halves where that pays, and one half travels while the experts work on the other. In
backward the weights' gradients are computed while those of the input travel.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from sennit.core.replay import remembered
from sennit.core.torch_private import is_in_backward
from sennit.kernels.experts.main_grad import Postponed
from sennit.parallel.expert.dispatchers.exchange import Exchange
from sennit.parallel.expert.dispatchers.protocol import LocalExperts, RoutedTokens

HALVES_FROM_IF_FROZEN = 256
"""The rows for an expert from each half of the tokens, below which a GPU does not take the halves apart.

Each half reads all weights. With fewer rows than this, reading them takes an H100 longer than multiplying by them.
"""
HALVES_FROM_IF_TRAINED = 768
"""Each half also adds to the fp32 sum of the weights' gradients, which moves four times the bytes.

Where that sum is a pass of its own, no arithmetic hides it, and it takes four times as many rows again to pay.
"""


class AllToAll:
    def __call__(self, tokens: RoutedTokens, experts: LocalExperts) -> Tensor:
        exchanges = remembered(lambda: _plan(tokens, experts))
        # On the CPU an expert's rows would have left the cache by the time that a postponed gradient needs them.
        postponed = Postponed([] if tokens.hidden.is_cpu else experts.main_grads)

        arrivals = []
        for exchange, (hidden, weights) in zip(exchanges, _parts(tokens, exchanges), strict=True):
            arrivals.append(exchange.dispatch(hidden, weights, meanwhile=postponed.run))

        results = []
        returns = []
        for exchange, arrival in zip(exchanges, arrivals, strict=True):
            hidden, weights, slots = arrival()
            result = experts.run(hidden, slots, weights, exchange.routed, tokens.needs_output)
            if hidden.requires_grad and postponed.main_grads:
                result.register_hook(postponed.begin)
            results.append(result)
            # A checkpoint stops its second run at the last tensor that backward needs, and would strand an exchange.
            if not is_in_backward():
                returns.append(exchange.combine(result))
        if not tokens.needs_output:
            return results[0]

        returns = returns or list(map(Exchange.combine, exchanges, results))
        outputs = [wait()[0] for wait in returns]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _plan(tokens: RoutedTokens, experts: LocalExperts) -> list[Exchange]:
    halves_from = None
    if experts.can_run_in_parts():
        if not experts.main_grads:
            halves_from = HALVES_FROM_IF_FROZEN
        else:
            halves_from = HALVES_FROM_IF_TRAINED * (1 if experts.adds_gradients_in_gemm else 4)
    homes = experts.placement.locate(tokens.top_k_index)
    return Exchange.plan(homes, experts.placement.experts, experts.group, experts.rows, halves_from)


def _parts(tokens: RoutedTokens, exchanges: list[Exchange]) -> Iterable[tuple[Tensor, Tensor]]:
    if len(exchanges) == 1:
        return [(tokens.hidden, tokens.top_k_weights)]
    lengths = [exchange.itinerary.tokens for exchange in exchanges]
    return zip(tokens.hidden.split(lengths), tokens.top_k_weights.split(lengths), strict=True)
