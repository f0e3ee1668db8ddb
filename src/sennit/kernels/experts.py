"""The experts' product as one autograd function, from the gather to the combine.

It keeps only the ungathered input and the first product for backward. The routing weight is applied before the down
projection, so that its gradient is <dy @ W_down, activation> + <dy, b_down>, and no expert's output is kept.
"""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch

from sennit.kernels import grouped, looped
from sennit.kernels.parts import GradientSink, Recipe, Routes, Stacks


def fused_experts(
    hidden: torch.Tensor,  # [tokens, hidden]
    choices: torch.Tensor,  # [tokens, k]; len(stacks.up) or more means no expert
    shares: torch.Tensor,  # [tokens, k], the routing weights
    stacks: Stacks,
    recipe: Recipe,
    routed: int | None = None,
) -> torch.Tensor:
    """`routed` is the number of choices that name an expert here, if the host knows it."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedExperts.apply(hidden.to(stacks.up.dtype), shares, choices, recipe, routed, *stacks)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        shares: torch.Tensor,
        choices: torch.Tensor,
        recipe: Recipe,
        routed: int | None,
        *weights: Any,
    ) -> torch.Tensor:
        stacks = Stacks(*weights)
        routes = Routes.sort(choices, len(stacks.up), routed)
        ctx.path = grouped if grouped.supports(hidden, routes, stacks) else looped
        ctx.recipe, ctx.shares_shape = recipe, shares.shape
        sorted_shares = shares.flatten()[routes.slots, None].to(hidden.dtype)
        output, firsts = ctx.path.forward(hidden, sorted_shares, routes, stacks, recipe)
        ctx.save_for_backward(hidden, sorted_shares, *routes[:4], *stacks, *firsts)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, to_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, shares, slots, tokens, experts, ends, *rest = ctx.saved_tensors
        weights, firsts = rest[: len(Stacks._fields)], rest[len(Stacks._fields) :]
        routes, stacks = Routes(slots, tokens, experts, ends, ctx.shares_shape[1]), Stacks(*weights)
        temporary = [
            GradientSink(weight) if needed and sink is None else None
            for weight, sink, needed in zip_longest(weights, ctx.recipe.sinks, ctx.needs_input_grad[5:])
        ]
        recipe = replace(ctx.recipe, sinks=tuple(a or b for a, b in zip_longest(ctx.recipe.sinks, temporary)))
        for sink in filter(None, recipe.sinks):
            # Experts with no token have a gradient of zero, which is not the same to an optimizer as none.
            sink.used = True
        with torch.autocast(hidden.device.type, enabled=False):
            to_hidden, to_sorted = ctx.path.backward(to_output, hidden, shares, firsts, routes, stacks, recipe)
        to_shares = to_sorted.new_zeros(ctx.shares_shape.numel()).index_copy_(0, slots, to_sorted)
        to_weights = [None if sink is None else sink.total() for sink in temporary]
        return to_hidden, to_shares.view(ctx.shares_shape), None, None, None, *to_weights
