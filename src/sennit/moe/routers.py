"""Chooses each token's experts. All of it is in fp32, and on indices."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from sennit.errors import OptionError
from sennit.options import require_choice, require_count, require_number


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool | None = None
    """Whether a token's routing weights are scaled to sum to 1. By default if k > 1: one weight of 1 learns nothing."""
    groups: int = 1
    top_groups: int | None = None
    """A token chooses only within this many of `groups` runs of experts, rated by their two best scores."""
    jitter: float = 0.0
    """In training, the router's input is multiplied by noise from 1 - jitter to 1 + jitter."""
    noise: float = 0.0
    """In training, the choice is made on logits with normal noise of this deviation."""
    sample_second: bool = False
    """In training, the choices after the best are drawn in proportion to their scores."""
    capacity_factor: float | None = None
    """An expert takes at most this many times its even share of a call's choices. None drops nothing."""
    min_capacity: int = 0
    drop: Literal["probability", "position", "random"] = "probability"
    """Which choices go first: the least likely, the last in the batch, or any (in evaluation, the last)."""

    def check(self, experts: int, k: int) -> None:
        require_choice("scores", self.scores, ("softmax", "sigmoid"))
        require_choice("drop", self.drop, ("probability", "position", "random"))
        require_choice("renormalize", self.renormalize, (True, False, None))
        for name, count in (("num_experts", experts), ("k", k), ("groups", self.groups)):
            require_count(name, count)
        require_count("min_capacity", self.min_capacity, least=0)
        require_number("jitter", self.jitter, allow_zero=True)
        require_number("noise", self.noise, allow_zero=True)
        if self.capacity_factor is not None:
            require_number("capacity_factor", self.capacity_factor)
        if k > experts:
            raise OptionError(f"k={k} is more than the {experts} experts. Use a k from 1 to {experts}.")
        if experts % self.groups:
            raise OptionError(f"groups={self.groups} does not divide the {experts} experts. Use a number that does.")
        if self.top_groups is not None:
            least = math.ceil(k * self.groups / experts)
            require_count("top_groups", self.top_groups, least)
            if self.top_groups > self.groups:
                raise OptionError(f"top_groups={self.top_groups} is more than groups={self.groups}. Use fewer.")


class Routed(NamedTuple):
    logits: torch.Tensor  # [tokens, experts]
    top_k_weights: torch.Tensor  # [tokens, k]
    top_k_index: torch.Tensor  # [tokens, k], marked as `sennit.moe.experts` says


class Router(nn.Module):
    selection_bias: torch.Tensor
    """Steers the choice, and never the routing weights. `balance="bias"` moves it."""

    def __init__(self, hidden: int, experts: int, k: int, options: RouterOptions) -> None:
        super().__init__()
        options.check(experts, k)
        self.experts = experts
        self.k = k
        self.options = options
        self.weight = nn.Parameter(torch.empty(experts, hidden).uniform_(-1, 1) * hidden**-0.5)
        self.register_buffer("selection_bias", torch.zeros(experts))

    def forward(self, hidden: torch.Tensor, is_token: torch.Tensor | None = None) -> Routed:
        options = self.options
        hidden = hidden.float()
        with torch.autocast(hidden.device.type, enabled=False):
            if self.training and options.jitter:
                hidden = hidden * torch.empty_like(hidden).uniform_(1 - options.jitter, 1 + options.jitter)
            logits = F.linear(hidden, self.weight.float())
        top_k_index = self._choose(logits.detach())
        top_k_weights = likelihoods = self._scores(logits).gather(1, top_k_index)
        if options.renormalize or (options.renormalize is None and self.k > 1):
            top_k_weights = top_k_weights / top_k_weights.sum(dim=1, keepdim=True).clamp(min=1e-20)
        if is_token is not None:
            top_k_index = top_k_index.masked_fill(~is_token[:, None], 2 * self.experts)
        if options.capacity_factor is not None:
            top_k_index = self._drop(top_k_index, likelihoods.detach(), options.capacity_factor)
        return Routed(logits, top_k_weights, top_k_index)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Scores that sum to 1 for each token."""
        return F.normalize(self._scores(logits), p=1, dim=-1)

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(dim=-1) if self.options.scores == "softmax" else logits.sigmoid()

    def _choose(self, logits: torch.Tensor) -> torch.Tensor:
        options = self.options
        if self.training and options.noise:
            logits = logits + torch.randn_like(logits) * options.noise
        ratings = self._scores(logits) + self.selection_bias.float()
        if options.top_groups is not None:
            grouped = ratings.unflatten(1, (options.groups, -1))
            best = grouped.topk(min(2, grouped.shape[2])).values.sum(dim=2).topk(options.top_groups).indices
            is_shut = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            ratings = grouped.masked_fill(is_shut[..., None], -torch.inf).flatten(1)
        if self.training and options.sample_second:
            # The largest of score / Exp(1) are a draw without replacement, in proportion to the scores.
            drawn = ratings.clamp(min=1e-20) / torch.empty_like(ratings).exponential_()
            ratings = drawn.where(ratings.isfinite(), -1).scatter_(1, ratings.argmax(dim=1, keepdim=True), torch.inf)
        return ratings.topk(self.k).indices

    def _drop(self, top_k_index: torch.Tensor, likelihoods: torch.Tensor, factor: float) -> torch.Tensor:
        even_share = (top_k_index < self.experts).sum().double() / self.experts
        capacity = (even_share * factor).ceil().clamp(min=self.options.min_capacity)
        priority = likelihoods if self.options.drop == "probability" else None
        if self.options.drop == "random" and self.training:
            priority = torch.rand_like(likelihoods)
        is_dropped = (queue_places(top_k_index, priority) >= capacity) & (top_k_index < self.experts)
        return top_k_index + self.experts * is_dropped


def queue_places(top_k_index: torch.Tensor, priority: torch.Tensor | None = None) -> torch.Tensor:
    """Each choice's place among those for the same expert: by falling priority, then in the order of the tensor."""
    flat = top_k_index.flatten()
    numbers = torch.arange(top_k_index.numel(), device=top_k_index.device)
    order = numbers if priority is None else priority.flatten().argsort(descending=True, stable=True)
    experts, by_expert = flat[order].sort(stable=True)
    places = numbers - torch.searchsorted(experts, experts)
    return torch.empty_like(places).index_copy_(0, order[by_expert], places).view(top_k_index.shape)
