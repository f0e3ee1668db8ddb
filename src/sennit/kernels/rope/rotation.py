"""RoPE in PyTorch's operators, and the autograd function that every kernel for it shares.

Heads are [rows, heads, length, width]. Their first `2 * pairs` columns turn, column i with column `i + pairs`, and any
others pass unchanged. `cos` and `sin` are [rows or 1, length, 2 * pairs], or half as wide if both halves share them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rotate = Callable[[Tensor, Tensor, Tensor, int, bool], Tensor]
"""Takes the heads, cos, sin, the number of pairs, and whether to apply the transpose, as backward does."""


def reference_rotate(heads: Tensor, cos: Tensor, sin: Tensor, pairs: int, transposed: bool = False) -> Tensor:
    first = heads[..., :pairs]
    second = heads[..., pairs : 2 * pairs]
    rest = heads[..., 2 * pairs :]
    into_first, into_second = _sines(sin, pairs, transposed)
    sign = 1 if transposed else -1
    turned_first = first * cos[:, None, :, :pairs] + sign * second * into_first
    turned_second = second * cos[:, None, :, -pairs:] - sign * first * into_second
    return torch.cat([turned_first, turned_second, rest], dim=-1)


def rotate_in_few_passes(heads: Tensor, cos: Tensor, sin: Tensor, pairs: int, transposed: bool) -> Tensor:
    """With no negated copy and no concatenation, it moves half the bytes that transformers' own formula does."""
    turned = torch.empty_like(heads)
    if 2 * pairs < heads.shape[-1]:
        turned[..., 2 * pairs :] = heads[..., 2 * pairs :]
    halves = slice(pairs), slice(pairs, 2 * pairs)
    cosines = cos[:, None, :, :pairs], cos[:, None, :, -pairs:]
    signs = (1, -1) if transposed else (-1, 1)
    for own, other, cosine, sine, sign in zip(
        halves, reversed(halves), cosines, _sines(sin, pairs, transposed), signs, strict=True
    ):
        torch.mul(heads[..., own], cosine, out=turned[..., own]).addcmul_(heads[..., other], sine, value=sign)
    return turned


def _sines(sin: Tensor, pairs: int, transposed: bool) -> tuple[Tensor, Tensor]:
    first = sin[:, None, :, :pairs]
    second = sin[:, None, :, -pairs:]
    return (second, first) if transposed else (first, second)


class Rotation(torch.autograd.Function):
    """RoPE is linear, so backward is the same kernel, and keeps nothing but the angles."""

    @staticmethod
    def forward(ctx: Any, rotate: Rotate, heads: Tensor, cos: Tensor, sin: Tensor, pairs: int, transposed: bool) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.settings = rotate, pairs, transposed
        return rotate(heads, cos, sin, pairs, transposed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rotate, pairs, transposed = ctx.settings
        grad_heads = Rotation.apply(rotate, grad_output, *ctx.saved_tensors, pairs, not transposed)
        return None, grad_heads, None, None, None, None
