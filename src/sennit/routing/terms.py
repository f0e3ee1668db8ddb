"""Ways to keep the experts' load even. A term is made from sums that add up over layers, and so over stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sennit.core.weights import Weight
from sennit.moe.counting import count_choices, switch_loss
from sennit.routing.recorder import Choices, Routing, Scores


@dataclass(frozen=True)
class PooledBalance:
    """Mixtral's term, which pools all layers before it multiplies."""

    experts: int
    k: int

    @property
    def width(self) -> int:
        return 2 * self.experts + 1

    def sums(self, routing: Routing) -> list[torch.Tensor]:
        """For each layer: tokens for each expert, summed probabilities, and the number of tokens."""
        layers = []
        for scores in routing.scores:
            probabilities = scores.rows().softmax(dim=-1)
            mask = routing.mask(probabilities)
            counts = count_choices(probabilities.topk(self.k, dim=-1).indices, mask, self.experts)
            layers.append(torch.cat([counts, (probabilities * mask[:, None]).sum(dim=0), mask.sum()[None]]))
        return routing.totals(layers)

    def term(self, sums: torch.Tensor) -> torch.Tensor:
        counts, probabilities, tokens = sums.split([self.experts, self.experts, 1])
        return self.experts * (counts * probabilities).sum() / tokens[0].clamp(min=1) ** 2


class LayerBalance:
    """Each layer's Switch loss, averaged over the layers."""

    width = 2

    def sums(self, routing: Routing) -> list[torch.Tensor]:
        layers = [self.over_tokens(*layer) for layer in zip(routing.scores, routing.choices(), strict=True)]
        return [torch.stack([term, torch.ones_like(term)]) for term in map(self.of_layer, routing.totals(layers))]

    def over_tokens(self, scores: Scores, choices: Choices) -> torch.Tensor:
        """Tokens for each expert, summed probabilities, and the number of tokens."""
        counts = count_choices(choices.experts, choices.is_token, scores.logits.shape[-1])
        return torch.cat([counts, _summed_probabilities(scores, choices), choices.is_token.sum()[None]])

    def of_layer(self, totals: torch.Tensor) -> torch.Tensor:
        counts, probabilities = totals[:-1].chunk(2)
        return switch_loss(counts, probabilities, totals[-1])

    def term(self, sums: torch.Tensor) -> torch.Tensor:
        return sums[0] / sums[1].clamp(min=1)


class GlobalBalance(LayerBalance):
    """Each layer's Switch loss on the whole batch, averaged over the layers.

    Given the batch's counts it is a sum over tokens, so a micro-batch gives its own tokens' part of it.
    """

    def sums(self, routing: Routing) -> list[torch.Tensor]:
        if routing.batch_counts is None:
            return []
        terms = []
        for key, scores, choices in routing.runs():
            counts = routing.batch_counts[key]
            k = choices.experts.shape[1]
            terms.append(switch_loss(counts, _summed_probabilities(scores, choices), counts.sum() / k)[None])
        return [torch.cat([term, torch.ones_like(term)]) for term in routing.totals(terms)]


def _summed_probabilities(scores: Scores, choices: Choices) -> torch.Tensor:
    return (scores.to_probabilities(scores.rows()) * choices.is_token[:, None]).sum(dim=0)


class ZLoss(LayerBalance):
    """The mean square of a token's log-sum-exp of router logits, averaged over the layers."""

    def over_tokens(self, scores: Scores, choices: Choices) -> torch.Tensor:
        squares = scores.rows().logsumexp(dim=1).square()
        return torch.stack([(squares * choices.is_token).sum(), choices.is_token.sum()])

    def of_layer(self, totals: torch.Tensor) -> torch.Tensor:
        return totals[0] / totals[1].clamp(min=1)


@dataclass(frozen=True)
class Term:
    formula: PooledBalance | LayerBalance
    weight: float
    name: str
    """Its field in a report."""


@dataclass(frozen=True)
class BiasBalance:
    """DeepSeek-V3's rule: after each step, an expert's selection bias moves a fixed amount against its excess load."""

    biases: Sequence[Weight]
    rate: float

    @torch.no_grad()
    def update(self, tokens_per_expert: Sequence[Sequence[int]]) -> None:
        for bias, layer in zip(self.biases, tokens_per_expert, strict=True):
            if bias.held:
                counts = torch.tensor(layer).to(bias.master.device, non_blocking=True)
                bias.master += self.rate * (counts.sum() - counts * len(counts)).sign().view_as(bias.master)
