"""Watches the routers during a pass: counts each expert's tokens, and builds the balance term."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.moe.sharded import ShardedExperts


@dataclass
class Routing:
    """What the routers did in one forward pass."""

    is_token: torch.Tensor | None
    """[tokens], false for padding. None if there is no padding."""
    choices: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)

    def mask(self, rows: torch.Tensor) -> torch.Tensor:
        """1 for each of `rows` that is a token. A layer that routes something other than tokens has no padding."""
        if self.is_token is None or len(self.is_token) != len(rows):
            return torch.ones(len(rows), dtype=torch.int64, device=rows.device)
        return self.is_token.long()

    def count(self, choices: torch.Tensor, experts: int) -> torch.Tensor:
        """Tokens for each expert, as integers. Choices past the last expert are left out."""
        counts = torch.zeros(experts + 1, dtype=torch.int64, device=choices.device)
        mask = self.mask(choices)[:, None].expand_as(choices)
        return counts.scatter_add_(0, choices.clamp(max=experts).flatten(), mask.flatten())[:-1]


class RoutingWatch:
    """Records only inside `watching`, so recomputation in backward is never counted."""

    def __init__(self, layers: Sequence[ShardedExperts], routers: Sequence[tuple[nn.Module, int]]) -> None:
        """`routers` are the modules that give router logits, each with their place in its output."""
        self.sizes = [layer.placement.experts for layer in layers]
        self._routing: Routing | None = None
        for index, layer in enumerate(layers):
            layer.on_choices = partial(self._note_choices, index)
        for router, place in routers:
            router.register_forward_hook(partial(self._note_logits, place))

    @contextmanager
    def watching(self, is_token: torch.Tensor | None) -> Iterator[Routing]:
        self._routing = Routing(None if is_token is None else is_token.flatten())
        try:
            yield self._routing
        finally:
            self._routing = None

    def add_counts(self, routing: Routing, totals: torch.Tensor) -> None:
        """Adds a pass's counts to `totals`, which has all layers' experts in a row."""
        by_layer = totals.split(self.sizes)
        for index, choices in routing.choices:
            by_layer[index].add_(routing.count(choices, self.sizes[index]))

    def _note_choices(self, index: int, choices: torch.Tensor) -> None:
        if self._routing is not None:
            self._routing.choices.append((index, choices))

    def _note_logits(self, place: int, _router: nn.Module, _inputs: Any, output: Any) -> None:
        # Only a reference is kept. Any work here would be missing when the block is recomputed.
        if self._routing is not None:
            logits = output[place] if isinstance(output, tuple) else output
            self._routing.logits.append(logits)


@dataclass(frozen=True)
class PooledBalance:
    """Mixtral's term, which pools all layers before it multiplies. Its sums add up over layers, and so over stages."""

    experts: int
    k: int

    @property
    def width(self) -> int:
        return 2 * self.experts + 1

    def sums(self, routing: Routing) -> list[torch.Tensor]:
        """For each layer: tokens for each expert, summed probabilities, and the number of tokens."""
        layers = []
        for logits in routing.logits:
            probabilities = logits.reshape(-1, logits.shape[-1]).float().softmax(dim=-1)
            mask = routing.mask(probabilities)
            counts = routing.count(probabilities.topk(self.k, dim=-1).indices, self.experts)
            layers.append(torch.cat([counts, (probabilities * mask[:, None]).sum(dim=0), mask.sum()[None]]))
        return layers

    def term(self, sums: torch.Tensor) -> torch.Tensor:
        counts, probabilities, tokens = sums.split([self.experts, self.experts, 1])
        return self.experts * (counts * probabilities).sum() / tokens[0].clamp(min=1) ** 2
