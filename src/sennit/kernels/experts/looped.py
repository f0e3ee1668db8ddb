"""The experts one at a time, on any device. On a CPU its tokens then stay in cache from the gather to the combine."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.cpu.expert_steps import steps_for
from sennit.kernels.cpu.matmul import common_rows
from sennit.kernels.dequantize.formats import ExpertByExpert, QuantizedStack
from sennit.kernels.experts.operands import Choices, ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.projection import Projection
from sennit.kernels.matmul import matmul

BLOCK_ROWS = 1024


class Block(NamedTuple):
    """Some of one expert's slots. Rows of weight zero may follow them, to give the matmuls a common shape."""

    expert: int
    slots: slice
    tokens: Tensor  # [length]
    filled_tokens: Tensor  # [length + filling]
    routing_weights: Tensor  # [length + filling, 1]


class OneAtATime:
    """A `Projection`, applied to one expert's rows.

    A low-rank update's thin matmuls are made as [rank, rows], and from rows of the factors. The other way round, a
    CPU's BLAS takes up to three times as long.
    """

    def __init__(self, projection: Projection) -> None:
        _, self._transposed, self._a, b, self.main_grads = projection
        stack = projection.stack
        self._stack = ExpertByExpert(stack) if isinstance(stack, QuantizedStack) else stack
        self._b = None if b is None else b.mT.contiguous()  # [experts, rank, out]

    def forward(self, expert: int, input: Tensor) -> Tensor:
        output = matmul(input, self._stack[expert])
        if self._a is None or self._b is None:
            return output
        return output.addmm_(self._a[expert].mm(input.T).T, self._b[expert])

    def through_b(self, expert: int, grad_output: Tensor) -> Any:
        """What both of the next two need, if there is an update: [rank, rows]."""
        return None if self._b is None else self._b[expert].mm(grad_output.T)

    def backward(self, expert: int, grad_output: Tensor, through_b: Any) -> Tensor:
        grad_input = matmul(grad_output, self._stack[expert].T)
        return grad_input if self._a is None else grad_input.addmm_(through_b.T, self._a[expert])

    def add_gradients(self, expert: int, input: Tensor, grad_output: Tensor, through_b: Any) -> None:
        main_grad, a_grad, b_grad = self.main_grads
        if main_grad is not None:
            main_grad.add_matmul(expert, *((input.T, grad_output) if self._transposed else (grad_output.T, input)))
        if a_grad is not None:
            a_grad.add_matmul(expert, through_b, input)
        if b_grad is not None and self._a is not None:
            b_grad.add(expert, self._a[expert].mm(input.T).mm(grad_output).T)


def _blocks(routes: Routes, routing_weights: Tensor, stacks: Stacks) -> Iterator[Block]:
    tokens = F.pad(routes.tokens, (0, BLOCK_ROWS))
    begin = 0
    like_down = routing_weights.new_empty(()).expand(stacks.down.shape)
    for expert, end in enumerate(routes.ends.tolist()):
        parts = -(-(end - begin) // BLOCK_ROWS)
        for part in range(parts):
            start, stop = (begin + (end - begin) * edge // parts for edge in (part, part + 1))
            filling = common_rows(stop - start, like_down) - (stop - start)
            weights = F.pad(routing_weights[start:stop], (0, 0, 0, filling)) if filling else routing_weights[start:stop]
            own = tokens[start:stop]
            yield Block(expert, slice(start, stop), own, tokens[start : stop + filling] if filling else own, weights)
        begin = end


class LoopedBackend:
    def forward(self, hidden: Tensor, choices: Choices, stacks: Stacks, spec: ExpertsSpec) -> tuple[Tensor, list[Any]]:
        routes = Routes.sort(choices.top_k_index, len(stacks.up), choices.routed)
        routing_weights = choices.top_k_weights.flatten()[routes.slots, None].to(hidden.dtype)
        output, preacts = forward(hidden, routing_weights, routes, stacks, spec)
        like_choices = choices.top_k_weights.new_empty(*choices.top_k_index.shape, 0)  # Only its shape is needed.
        return output, [like_choices, routing_weights, *routes[:4], *preacts]

    def backward(
        self, grad_output: Tensor, hidden: Tensor, kept: Sequence[Any], stacks: Stacks, spec: ExpertsSpec
    ) -> tuple[Tensor, Tensor]:
        like_choices, routing_weights, slots, tokens, experts, ends, *preacts = kept
        shape = like_choices.shape[:2]
        routes = Routes(slots, tokens, experts, ends, shape[1])
        grad_input, by_slot = backward(grad_output, hidden, routing_weights, preacts, routes, stacks, spec)
        grad_routing = by_slot.new_zeros(shape.numel()).index_copy_(0, slots, by_slot)
        return grad_input, grad_routing.view(shape)


def forward(
    hidden: Tensor, routing_weights: Tensor, routes: Routes, stacks: Stacks, spec: ExpertsSpec
) -> tuple[Tensor, list[Tensor]]:
    up, down = map(OneAtATime, Projection.both(stacks, spec))
    steps = steps_for(spec.activation, hidden, *(each for each in stacks[:2] if isinstance(each, Tensor)))
    output = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    preacts = []
    for block in _blocks(routes, routing_weights, stacks):
        preact = up.forward(block.expert, steps.gather(hidden, block.filled_tokens))
        if stacks.up_bias is not None:
            preact += stacks.up_bias[block.expert]
        preacts.append(preact)
        if not spec.needs_output:
            continue
        result = down.forward(block.expert, steps.activate(preact, block.routing_weights))
        if stacks.down_bias is not None:
            result.addcmul_(block.routing_weights, stacks.down_bias[block.expert])
        steps.scatter_add(output, block.tokens, result)
    return output.to(hidden.dtype), preacts


def backward(
    grad_output: Tensor,
    hidden: Tensor,
    routing_weights: Tensor,
    preacts: Sequence[Tensor],
    routes: Routes,
    stacks: Stacks,
    spec: ExpertsSpec,
) -> tuple[Tensor, Tensor]:
    up, down = map(OneAtATime, Projection.both(stacks, spec))
    steps = steps_for(spec.activation, hidden, *(each for each in stacks[:2] if isinstance(each, Tensor)))
    up_bias_grad, down_bias_grad = spec.main_grads[2:4]
    grad_input = torch.zeros(hidden.shape, dtype=torch.float32, device=hidden.device)
    grad_routing = torch.zeros(len(routing_weights), dtype=torch.float32, device=hidden.device)
    for block, preact in zip(_blocks(routes, routing_weights, stacks), preacts, strict=True):
        expert = block.expert
        routing_weight = block.routing_weights
        grad_result = steps.gather(grad_output, block.filled_tokens)
        through_b = down.through_b(expert, grad_result)
        grad_weighted = down.backward(expert, grad_result, through_b)
        weighted, grad_preact, grad_weight = steps.activate_backward(preact, routing_weight, grad_weighted)
        if stacks.down_bias is not None:
            grad_weight += grad_result @ stacks.down_bias[expert]
        grad_routing[block.slots] = grad_weight[: len(block.tokens)]
        if any(down.main_grads):
            down.add_gradients(expert, weighted, grad_result, through_b)
        if down_bias_grad is not None:
            down_bias_grad.add(expert, routing_weight[:, 0] @ grad_result)
        through_b = up.through_b(expert, grad_preact)
        if spec.needs_grad_input:
            steps.scatter_add(grad_input, block.tokens, up.backward(expert, grad_preact, through_b))
        if any(up.main_grads):
            up.add_gradients(expert, steps.gather(hidden, block.filled_tokens), grad_preact, through_b)
        if up_bias_grad is not None:
            up_bias_grad.add(expert, grad_preact.sum(0, dtype=torch.float32))
    return grad_input.to(hidden.dtype), grad_routing
