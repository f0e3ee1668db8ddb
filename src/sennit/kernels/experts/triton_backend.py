"""The experts on Triton's grouped GEMMs, which take any width, any LoRA rank and any quantized format.

Forward is two GEMMs and the combine. Backward is two GEMMs, the combine, and a GEMM for each weight that trains. LoRA
adds a thin GEMM before each. Nothing makes the host wait, on any card.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.kernels.experts.operands import Choices, ExpertsSpec, Stacks
from sennit.kernels.experts.projection import Projection
from sennit.kernels.experts.steps import Steps
from sennit.kernels.experts.tiles import Tile
from sennit.kernels.experts.triton_launch import ByToken, Gemms, Update
from sennit.kernels.experts.triton_routes import SortedSlots
from sennit.kernels.triton_rows import sum_rows


@dataclass(frozen=True)
class TritonBackend:
    tile: Tile

    def forward(self, hidden: Tensor, choices: Choices, stacks: Stacks, spec: ExpertsSpec) -> tuple[Tensor, list[Any]]:
        up, down = Projection.both(stacks, spec)
        routes = SortedSlots.of(choices.top_k_index, len(stacks.up), choices.routed)
        top_k_weights = choices.top_k_weights.contiguous()
        gemms = Gemms(routes, top_k_weights, self.tile)

        up_update = _forward_update(gemms, ByToken(hidden), up)
        if gate := spec.activation.gate:
            weighted = gemms.new_rows(down.inputs, hidden)
            preact = gemms.matmul(ByToken(hidden), up.stack, up_update, stacks.up_bias, "activation", gate, weighted)
        else:
            preact = gemms.matmul(ByToken(hidden), up.stack, up_update, stacks.up_bias)
            weighted = Steps(spec.activation).activate(preact, _sorted_weights(top_k_weights, routes, hidden))

        down_update = _forward_update(gemms, weighted, down)
        low_ranks = [update and update.low_rank for update in (up_update, down_update)]
        kept = [top_k_weights, preact, *low_ranks, *routes]
        if not spec.needs_output:
            return torch.empty_like(hidden), kept
        epilogue = None if stacks.down_bias is None else "weighted bias"
        result = gemms.matmul(weighted, down.stack, down_update, stacks.down_bias, epilogue)
        return sum_rows(result, routes.places), kept

    def backward(
        self, grad_output: Tensor, hidden: Tensor, kept: Sequence[Any], stacks: Stacks, spec: ExpertsSpec
    ) -> tuple[Tensor | None, Tensor]:
        up, down = Projection.both(stacks, spec)
        up_bias_grad, down_bias_grad = spec.main_grads[2:4]
        top_k_weights, preact, up_low_rank, down_low_rank, *slots = kept
        routes = SortedSlots(*slots)
        gemms = Gemms(routes, top_k_weights, self.tile)
        grad_result = ByToken(grad_output)

        down_update = _backward_update(gemms, grad_result, down)
        transposed = down.backward_stack
        if gate := spec.activation.gate:
            weighted: Any = gemms.new_rows(down.inputs, hidden) if any(down.main_grads[:2]) else None
            column_tiles = gemms.column_tiles(transposed, "gradients", gate)
            terms = gemms.new_rows(column_tiles, hidden, dtype=torch.float32)
            grad_preact = gemms.matmul(
                grad_result, transposed, down_update, None, "gradients", gate, weighted, preact, terms
            )
        else:
            grad_weighted = gemms.matmul(grad_result, transposed, down_update)
            weights = _sorted_weights(top_k_weights, routes, hidden)
            weighted, grad_preact, terms = Steps(spec.activation).activate_backward(preact, weights, grad_weighted)
            terms = terms[:, None]
        of_bias = None if stacks.down_bias is None else gemms.matmul(grad_result, stacks.down_bias[:, :, None])
        grad_routing = routes.routing_gradient(terms, of_bias, top_k_weights.dtype)
        _add_gradients(gemms, down, weighted, down_low_rank, grad_result, down_update)
        if down_bias_grad is not None:
            gemms.add_gradient(down_bias_grad, _sorted_weights(top_k_weights, routes, hidden), grad_result)

        up_update = _backward_update(gemms, grad_preact, up)
        grad_input = None
        if spec.needs_grad_input:
            grad_input = sum_rows(gemms.matmul(grad_preact, up.backward_stack, up_update), routes.places)
        _add_gradients(gemms, up, ByToken(hidden), up_low_rank, grad_preact, up_update)
        if up_bias_grad is not None:
            gemms.add_gradient(up_bias_grad, gemms.new_rows(1, hidden).fill_(1), grad_preact)
        return grad_input, grad_routing


def _forward_update(gemms: Gemms, inputs: Tensor | ByToken, projection: Projection) -> Update | None:
    if projection.a is None or projection.b is None:
        return None
    return Update(gemms.matmul(inputs, projection.a.mT), projection.b.mT)


def _backward_update(gemms: Gemms, grad_output: Tensor | ByToken, projection: Projection) -> Update | None:
    if projection.a is None or projection.b is None:
        return None
    return Update(gemms.matmul(grad_output, projection.b), projection.a)


def _add_gradients(
    gemms: Gemms,
    projection: Projection,
    inputs: Tensor | ByToken,
    low_rank: Tensor,  # `inputs @ A.T`, from forward
    grad_output: Tensor | ByToken,
    update: Update | None,  # It has `grad_output @ B`
) -> None:
    main_grad, a_grad, b_grad = projection.main_grads
    gemms.add_gradient(main_grad, *((inputs, grad_output) if projection.transposed else (grad_output, inputs)))
    if update is not None:
        gemms.add_gradient(a_grad, update.low_rank, inputs)
        gemms.add_gradient(b_grad, grad_output, low_rank)


def _sorted_weights(top_k_weights: Tensor, routes: SortedSlots, like: Tensor) -> Tensor:
    return top_k_weights.flatten()[routes.slots, None].to(like.dtype)
