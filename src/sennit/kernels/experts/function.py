"""The experts as one autograd function, from the gather to the combine. A back end does the arithmetic.

It keeps only the ungathered input and the first matmul's result for backward. The routing weight is applied before the
down projection, so that its gradient is <dy @ W_down, activation> + <dy, b_down>, and no expert's output is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.looped import LoopedBackend
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Choices, ExpertsSpec, Stacks


class Backend(Protocol):
    def forward(self, hidden: Tensor, choices: Choices, stacks: Stacks, spec: ExpertsSpec) -> tuple[Tensor, list[Any]]:
        """The output, and the tensors to keep for backward."""

    def backward(
        self, grad_output: Tensor, hidden: Tensor, kept: Sequence[Any], stacks: Stacks, spec: ExpertsSpec
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of `hidden` and of the routing weights. The stacks' are added to `spec.main_grads`."""


def fused_experts(
    hidden: Tensor,  # [tokens, hidden]
    top_k_index: Tensor,  # [tokens, k]; len(stacks.up) or more means no expert
    top_k_weights: Tensor,  # [tokens, k], the routing weights
    stacks: Stacks,
    spec: ExpertsSpec,
    routed: int | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """`routed` is the number of choices that name an expert here, if the host knows it.

    With no `backend`, as for a layer outside an engine, it takes PyTorch's operators.
    """
    hidden = hidden.to(spec.dtype or stacks.up.dtype)
    if backend is None:
        backend = GroupedBackend() if GroupedBackend.suits(hidden, stacks) else LoopedBackend()
    if not len(hidden) or not len(stacks.up) or routed == 0:
        backend = LoopedBackend()  # There is no work, and no other back end takes that.
    if isinstance(backend, GroupedBackend):
        stacks = backend.with_aligned_ranks(stacks)
    with torch.autocast(hidden.device.type, enabled=False):
        return _FusedExperts.apply(hidden, top_k_weights, top_k_index, routed, spec, backend, *stacks)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        top_k_weights: Tensor,
        top_k_index: Tensor,
        routed: int | None,
        spec: ExpertsSpec,
        backend: Backend,
        *weights: Any,
    ) -> Tensor:
        choices = Choices(top_k_index, top_k_weights, routed)
        output, kept = backend.forward(hidden, choices, spec.stacks(weights, hidden.dtype), spec)
        ctx.spec = spec
        ctx.backend = backend
        ctx.save_for_backward(hidden, *weights, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *rest = ctx.saved_tensors
        weights = rest[: len(Stacks._fields)]
        kept = rest[len(Stacks._fields) :]
        temporary = [
            MainGrad(weight) if needed and main_grad is None else None
            for weight, main_grad, needed in zip_longest(weights, ctx.spec.main_grads, ctx.needs_input_grad[6:])
        ]
        main_grads = tuple(a or b for a, b in zip_longest(ctx.spec.main_grads, temporary))
        spec = replace(ctx.spec, main_grads=main_grads, needs_grad_input=ctx.needs_input_grad[0])
        for main_grad in filter(None, spec.main_grads):
            # Experts with no token have a gradient of zero, which is not the same to an optimizer as none.
            main_grad.used = True
        with torch.autocast(hidden.device.type, enabled=False):
            stacks = spec.stacks(weights, hidden.dtype)
            grad_input, grad_routing = ctx.backend.backward(grad_output, hidden, kept, stacks, spec)
        grad_stacks = [None if main_grad is None else main_grad.total() for main_grad in temporary]
        return grad_input, grad_routing, None, None, None, None, *grad_stacks
