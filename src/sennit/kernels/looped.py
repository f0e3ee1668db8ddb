"""The CPU path: one expert at a time, so that its tokens stay in cache from the gather to the combine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sennit.kernels.parts import GradientSink, Recipe, Routes, Stacks
from sennit.kernels.products import ROW_STEP, is_tuned, multiply
from sennit.kernels.projection import Projection

BLOCK_ROWS = 1024


class Block(NamedTuple):
    """Some of one expert's slots. Rows of weight zero may follow them, to give the products a common shape."""

    expert: int
    slots: slice
    length: int
    tokens: torch.Tensor  # [length + filling]
    shares: torch.Tensor  # [length + filling, 1]

    def times(self, rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        return multiply(rows, stack[self.expert])

    def add_product(self, sink: GradientSink, left: torch.Tensor, right: torch.Tensor) -> None:
        sink.add_product(self.expert, left.T, right)

    def add_rows(self, total: torch.Tensor, rows: torch.Tensor) -> None:
        total.index_add_(0, self.tokens[: self.length], rows[: self.length].float())


def _blocks(routes: Routes, shares: torch.Tensor, stacks: Stacks) -> Iterator[Block]:
    tokens, step = F.pad(routes.tokens, (0, ROW_STEP)), ROW_STEP if is_tuned(stacks.down) else 1
    begin = 0
    for expert, end in enumerate(routes.ends.tolist()):
        parts = -(-(end - begin) // BLOCK_ROWS)
        for part in range(parts):
            start, stop = (begin + (end - begin) * edge // parts for edge in (part, part + 1))
            filling = (start - stop) % step if stop - start > step else 0
            weights = F.pad(shares[start:stop], (0, 0, 0, filling)) if filling else shares[start:stop]
            yield Block(expert, slice(start, stop), stop - start, tokens[start : stop + filling], weights)
        begin = end


def forward(
    hidden: torch.Tensor, shares: torch.Tensor, routes: Routes, stacks: Stacks, recipe: Recipe
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    up, down = Projection.both(stacks, recipe)
    output, firsts = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device), []
    for block in _blocks(routes, shares, stacks):
        first = up.forward(block.times, hidden.index_select(0, block.tokens))
        if stacks.up_bias is not None:
            first += stacks.up_bias[block.expert]
        result = down.forward(block.times, recipe.activation(first).mul_(block.shares))
        if stacks.down_bias is not None:
            result.addcmul_(block.shares, stacks.down_bias[block.expert])
        block.add_rows(output, result)
        firsts.append(first)
    return output.to(hidden.dtype), firsts


def backward(
    to_output: torch.Tensor,
    hidden: torch.Tensor,
    shares: torch.Tensor,
    firsts: Sequence[torch.Tensor],
    routes: Routes,
    stacks: Stacks,
    recipe: Recipe,
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = Projection.both(stacks, recipe)
    up_bias_sink, down_bias_sink = recipe.sinks[2:4]
    to_hidden = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    to_shares = torch.zeros(len(shares), dtype=torch.float32, device=hidden.device)
    for block, first in zip(_blocks(routes, shares, stacks), firsts, strict=True):
        expert, share = block.expert, block.shares
        to_result = to_output.index_select(0, block.tokens)
        activated, pullback = recipe.activation.with_pullback(first)
        to_weighted = down.backward(block.times, to_result)
        to_share = torch.sum(to_weighted * activated, dim=1, dtype=torch.float32)
        if stacks.down_bias is not None:
            to_share += to_result @ stacks.down_bias[expert]
        to_shares[block.slots] = to_share[: block.length]
        if any(down.sinks):
            down.add_gradients(block.times, block.add_product, activated * share, to_result)
        if down_bias_sink is not None:
            down_bias_sink.add(expert, share[:, 0] @ to_result)
        to_first = pullback(to_weighted.mul_(share))
        block.add_rows(to_hidden, up.backward(block.times, to_first))
        if any(up.sinks):
            up.add_gradients(block.times, block.add_product, hidden.index_select(0, block.tokens), to_first)
        if up_bias_sink is not None:
            up_bias_sink.add(expert, to_first.sum(0, dtype=torch.float32))
    return to_hidden.to(hidden.dtype), to_shares
