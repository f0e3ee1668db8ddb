"""The CPU path: one expert at a time, so that its tokens stay in cache from the gather to the combine."""

from collections.abc import Iterator

import torch

from sennit.kernels.parts import GradientSink, Recipe, Routes, Stacks

BLOCK_ROWS = 1024


def _blocks(routes: Routes) -> Iterator[tuple[int, slice]]:
    start = 0
    for expert, end in enumerate(routes.ends.tolist()):
        parts = -(-(end - start) // BLOCK_ROWS)
        for part in range(parts):
            yield expert, slice(start + (end - start) * part // parts, start + (end - start) * (part + 1) // parts)
        start = end


def forward(
    hidden: torch.Tensor, shares: torch.Tensor, routes: Routes, stacks: Stacks, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = map(recipe.as_right_operand, stacks[:2])
    first = hidden.new_empty(len(shares), up.shape[-1])
    output = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    for expert, block in _blocks(routes):
        tokens, share = routes.tokens[block], shares[block]
        torch.mm(hidden.index_select(0, tokens), up[expert], out=first[block])
        if stacks.up_bias is not None:
            first[block] += stacks.up_bias[expert]
        result = recipe.activation(first[block]).mul_(share) @ down[expert]
        if stacks.down_bias is not None:
            result.addcmul_(share, stacks.down_bias[expert])
        output.index_add_(0, tokens, result.float())
    return output.to(hidden.dtype), first


def backward(
    to_output: torch.Tensor,
    hidden: torch.Tensor,
    shares: torch.Tensor,
    first: torch.Tensor,
    routes: Routes,
    stacks: Stacks,
    recipe: Recipe,
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = map(recipe.as_right_operand, stacks[:2])
    up_sink, down_sink, up_bias_sink, down_bias_sink = recipe.sinks
    to_hidden = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    to_shares = torch.zeros(len(shares), dtype=torch.float32, device=hidden.device)

    def add_product(sink: GradientSink, expert: int, inputs: torch.Tensor, to_outputs: torch.Tensor) -> None:
        sink.add_product(expert, *((inputs.T, to_outputs) if recipe.transposed else (to_outputs.T, inputs)))

    for expert, block in _blocks(routes):
        tokens, share = routes.tokens[block], shares[block]
        to_result = to_output.index_select(0, tokens)
        activated, pullback = recipe.activation.with_pullback(first[block])
        to_weighted = to_result @ down[expert].T
        torch.sum(to_weighted * activated, dim=1, dtype=torch.float32, out=to_shares[block])
        if stacks.down_bias is not None:
            to_shares[block] += to_result @ stacks.down_bias[expert]
        if down_sink is not None:
            add_product(down_sink, expert, activated * share, to_result)
        if down_bias_sink is not None:
            down_bias_sink.add(expert, share[:, 0] @ to_result)
        to_first = pullback(to_weighted.mul_(share))
        to_hidden.index_add_(0, tokens, (to_first @ up[expert].T).float())
        if up_sink is not None:
            add_product(up_sink, expert, hidden.index_select(0, tokens), to_first)
        if up_bias_sink is not None:
            up_bias_sink.add(expert, to_first.sum(0, dtype=torch.float32))
    return to_hidden.to(hidden.dtype), to_shares
