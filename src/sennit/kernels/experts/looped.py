"""The CPU path: one expert at a time, so that its tokens stay in cache from the gather to the combine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.projection import Projection
from sennit.kernels.products import ROW_STEP, is_tuned, multiply

BLOCK_ROWS = 1024


class Block(NamedTuple):
    """Some of one expert's slots. Rows of weight zero may follow them, to give the products a common shape."""

    expert: int
    slots: slice
    length: int
    tokens: torch.Tensor  # [length + filling]
    routing_weights: torch.Tensor  # [length + filling, 1]

    def times(self, rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        return multiply(rows, stack[self.expert])

    def add_product(self, main_grad: MainGrad, left: torch.Tensor, right: torch.Tensor) -> None:
        main_grad.add_product(self.expert, left.T, right)

    def add_rows(self, total: torch.Tensor, rows: torch.Tensor) -> None:
        total.index_add_(0, self.tokens[: self.length], rows[: self.length].float())


def _blocks(routes: Routes, routing_weights: torch.Tensor, stacks: Stacks) -> Iterator[Block]:
    tokens, step = F.pad(routes.tokens, (0, ROW_STEP)), ROW_STEP if is_tuned(stacks.down) else 1
    begin = 0
    for expert, end in enumerate(routes.ends.tolist()):
        parts = -(-(end - begin) // BLOCK_ROWS)
        for part in range(parts):
            start, stop = (begin + (end - begin) * edge // parts for edge in (part, part + 1))
            filling = (start - stop) % step if stop - start > step else 0
            weights = F.pad(routing_weights[start:stop], (0, 0, 0, filling)) if filling else routing_weights[start:stop]
            yield Block(expert, slice(start, stop), stop - start, tokens[start : stop + filling], weights)
        begin = end


def supports(hidden: torch.Tensor, routes: Routes, stacks: Stacks) -> bool:
    return True


def forward(
    hidden: torch.Tensor, routing_weights: torch.Tensor, routes: Routes, stacks: Stacks, spec: ExpertsSpec
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    up, down = Projection.both(stacks, spec)
    output, preacts = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device), []
    for block in _blocks(routes, routing_weights, stacks):
        preact = up.forward(block.times, hidden.index_select(0, block.tokens))
        if stacks.up_bias is not None:
            preact += stacks.up_bias[block.expert]
        result = down.forward(block.times, spec.activation(preact).mul_(block.routing_weights))
        if stacks.down_bias is not None:
            result.addcmul_(block.routing_weights, stacks.down_bias[block.expert])
        block.add_rows(output, result)
        preacts.append(preact)
    return output.to(hidden.dtype), preacts


def backward(
    grad_output: torch.Tensor,
    hidden: torch.Tensor,
    routing_weights: torch.Tensor,
    preacts: Sequence[torch.Tensor],
    routes: Routes,
    stacks: Stacks,
    spec: ExpertsSpec,
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = Projection.both(stacks, spec)
    up_bias_grad, down_bias_grad = spec.main_grads[2:4]
    grad_input = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    grad_routing = torch.zeros(len(routing_weights), dtype=torch.float32, device=hidden.device)
    for block, preact in zip(_blocks(routes, routing_weights, stacks), preacts, strict=True):
        expert, routing_weight = block.expert, block.routing_weights
        grad_result = grad_output.index_select(0, block.tokens)
        activated, pullback = spec.activation.with_pullback(preact)
        grad_weighted = down.backward(block.times, grad_result)
        grad_weight = torch.sum(grad_weighted * activated, dim=1, dtype=torch.float32)
        if stacks.down_bias is not None:
            grad_weight += grad_result @ stacks.down_bias[expert]
        grad_routing[block.slots] = grad_weight[: block.length]
        if any(down.main_grads):
            down.add_gradients(block.times, block.add_product, activated * routing_weight, grad_result)
        if down_bias_grad is not None:
            down_bias_grad.add(expert, routing_weight[:, 0] @ grad_result)
        grad_preact = pullback(grad_weighted.mul_(routing_weight))
        block.add_rows(grad_input, up.backward(block.times, grad_preact))
        if any(up.main_grads):
            up.add_gradients(block.times, block.add_product, hidden.index_select(0, block.tokens), grad_preact)
        if up_bias_grad is not None:
            up_bias_grad.add(expert, grad_preact.sum(0, dtype=torch.float32))
    return grad_input.to(hidden.dtype), grad_routing
