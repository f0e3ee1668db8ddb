"""The experts' product as one autograd function, from the gather to the combine.

It keeps only the ungathered input and the first product for backward. The routing weight is applied before the down
projection, so that its gradient is <dy @ W_down, activation> + <dy, b_down>, and no expert's output is kept.
"""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch

from sennit.kernels.experts import grouped, looped, triton_grouped
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks

BACKENDS = {"torch": (grouped, looped), "triton": (triton_grouped, grouped, looped)}
"""For each `kernels`, modules with `supports`, `forward` and `backward`. A call goes to the first that supports it."""


def fused_experts(
    hidden: torch.Tensor,  # [tokens, hidden]
    top_k_index: torch.Tensor,  # [tokens, k]; len(stacks.up) or more means no expert
    top_k_weights: torch.Tensor,  # [tokens, k], the routing weights
    stacks: Stacks,
    spec: ExpertsSpec,
    routed: int | None = None,
) -> torch.Tensor:
    """`routed` is the number of choices that name an expert here, if the host knows it."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedExperts.apply(hidden.to(stacks.up.dtype), top_k_weights, top_k_index, spec, routed, *stacks)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        top_k_weights: torch.Tensor,
        top_k_index: torch.Tensor,
        spec: ExpertsSpec,
        routed: int | None,
        *weights: Any,
    ) -> torch.Tensor:
        stacks = spec.stacks(weights)
        routes = Routes.sort(top_k_index, len(stacks.up), routed)
        ctx.backend = next(backend for backend in BACKENDS[spec.kernels] if backend.supports(hidden, routes, stacks))
        ctx.spec, ctx.top_k_shape = spec, top_k_weights.shape
        sorted_weights = top_k_weights.flatten()[routes.slots, None].to(hidden.dtype)
        output, preacts = ctx.backend.forward(hidden, sorted_weights, routes, stacks, spec)
        ctx.save_for_backward(hidden, sorted_weights, *routes[:4], *weights, *preacts)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, top_k_weights, slots, tokens, experts, ends, *rest = ctx.saved_tensors
        weights, preacts = rest[: len(Stacks._fields)], rest[len(Stacks._fields) :]
        routes, stacks = Routes(slots, tokens, experts, ends, ctx.top_k_shape[1]), ctx.spec.stacks(weights)
        temporary = [
            MainGrad(weight) if needed and main_grad is None else None
            for weight, main_grad, needed in zip_longest(weights, ctx.spec.main_grads, ctx.needs_input_grad[5:])
        ]
        main_grads = tuple(a or b for a, b in zip_longest(ctx.spec.main_grads, temporary))
        spec = replace(ctx.spec, main_grads=main_grads, needs_grad_input=ctx.needs_input_grad[0])
        for main_grad in filter(None, spec.main_grads):
            # Experts with no token have a gradient of zero, which is not the same to an optimizer as none.
            main_grad.used = True
        with torch.autocast(hidden.device.type, enabled=False):
            grad_input, grad_sorted = ctx.backend.backward(
                grad_output, hidden, top_k_weights, preacts, routes, stacks, spec
            )
        grad_routing = grad_sorted.new_zeros(ctx.top_k_shape.numel()).index_copy_(0, slots, grad_sorted)
        grad_stacks = [None if main_grad is None else main_grad.total() for main_grad in temporary]
        return grad_input, grad_routing.view(ctx.top_k_shape), None, None, None, *grad_stacks
