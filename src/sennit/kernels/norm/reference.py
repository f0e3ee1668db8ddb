"""RMS normalisation in plain autograd."""

from functools import partial

import torch
from torch import Tensor


def reference_rms_norm(input: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """Gemma and Qwen3.5 multiply by `1 + weight`: their `offset` is 1."""
    rows = input.float()
    normed = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + epsilon)
    return (normed * (weight.float() + offset)).to(input.dtype)


def differentiable_gradients(
    input: Tensor, weight: Tensor, epsilon: float, offset: float, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    """For a kernel's backward in a model that differentiates its own gradients, which takes autograd's operators."""
    pullback = torch.func.vjp(partial(reference_rms_norm, epsilon=epsilon, offset=offset), input, weight)[1]
    return pullback(grad_output)
