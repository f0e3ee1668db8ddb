"""The experts on SonicMoE's kernels for Hopper and Blackwell, where the package `sonic-moe` is installed."""

from typing import Any

import torch
from torch import Tensor

from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Stacks


def sonic_experts(
    hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, stacks: Stacks, spec: ExpertsSpec, routed: int | None
) -> Tensor:
    """Like `fused_experts`, for plain SwiGLU stacks. The library brings its own autograd functions."""
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    experts = len(stacks.up)
    if not len(hidden) or not experts or routed == 0:
        return fused_experts(hidden, top_k_index, top_k_weights, stacks, spec, routed)
    # It has no way to say "no expert". Where the host knows how many choices have one, only those are passed on.
    # Otherwise the others go to the last expert, with a weight of zero.
    has_expert = (top_k_index < experts).flatten()
    if routed is None:
        slots = torch.arange(len(has_expert), device=hidden.device)
    else:
        slots = torch.nonzero_static(has_expert, size=routed)[:, 0]
    up, down = (
        weight if main_grad is None else _IntoMainGrad.apply(weight, main_grad)
        for weight, main_grad in zip(stacks[:2], (*spec.main_grads, None, None), strict=False)
    )
    output, _ = moe_general_routing_inputs(
        x=hidden.to(up.dtype).contiguous(),
        router_scores=(top_k_weights.flatten() * has_expert)[slots],
        token_indices=(slots // top_k_index.shape[1]).int(),
        expert_indices=top_k_index.flatten()[slots].clamp(max=experts - 1).int(),
        w1=up.permute(1, 2, 0),
        b1=None,
        w2=down.permute(1, 2, 0),
        b2=None,
        E=experts,
        stream_id=torch.cuda.current_stream().cuda_stream,
        activation_type=ActivationType.SWIGLU,
        is_inference_mode_enabled=not torch.is_grad_enabled(),
        concat_layout=True,
    )
    return output


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: MainGrad) -> Tensor:
        ctx.main_grad = main_grad
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        main_grad = ctx.main_grad
        main_grad.submit(lambda: main_grad.add_all(gradient))
        return None, None
