"""`F.rms_norm` for the stand-in, as the operators that CUDA has for it: one kernel forward, and two backward.

On the CPU it falls apart into a dozen operators, which would keep more for backward and count as many more passes.
"""

import torch
from torch import Tensor


@torch.library.custom_op("stand_in::rms_norm", mutates_args=())
def forward(input: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed, _ = normalise(input, eps)
    return (normed if weight is None else normed * weight).to(input.dtype).contiguous()


@torch.library.custom_op("stand_in::rms_norm_input_gradient", mutates_args=())
def input_gradient(grad_output: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed, scale = normalise(input, eps)
    gradient = grad_output.float() if weight is None else grad_output.float() * weight
    return ((gradient - normed * (gradient * normed).mean(-1, keepdim=True)) * scale).to(input.dtype).contiguous()


@torch.library.custom_op("stand_in::rms_norm_weight_gradient", mutates_args=())
def weight_gradient(grad_output: Tensor, input: Tensor, eps: float) -> Tensor:
    return (grad_output * normalise(input, eps)[0]).reshape(-1, input.shape[-1]).sum(0).to(input.dtype)


def normalise(input, eps):
    scale = torch.rsqrt(input.float().square().mean(-1, keepdim=True) + eps)
    return input * scale, scale


forward.register_fake(lambda input, *_: input.new_empty(input.shape))
input_gradient.register_fake(lambda _, input, *__: input.new_empty(input.shape))
weight_gradient.register_fake(lambda _, input, eps: input.new_empty(input.shape[-1]))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight, eps):
        ctx.save_for_backward(input, weight)
        ctx.eps = eps
        return forward(input, weight, eps)

    @staticmethod
    def backward(ctx, grad_output):
        input, weight = ctx.saved_tensors
        of_weight = weight_gradient(grad_output, input, ctx.eps) if ctx.needs_input_grad[1] else None
        return input_gradient(grad_output, input, weight, ctx.eps), of_weight, None


def fused_rms_norm(on_cpu, input, normalized_shape, weight=None, eps=None):
    is_fused = input.is_cuda and len(normalized_shape) == 1 and (weight is None or weight.dtype == input.dtype)
    return Fused.apply(input, weight, eps) if is_fused and eps else on_cpu(input, normalized_shape, weight, eps)
