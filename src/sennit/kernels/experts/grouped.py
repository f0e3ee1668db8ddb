"""The experts on PyTorch's `grouped_mm`: all of a rank's experts in one GEMM, with the steps between as kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.dequantize.stacks import with_torch
from sennit.kernels.experts.grouped_mm import GroupedGemms
from sennit.kernels.experts.operands import Choices, ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.projection import Projection
from sennit.kernels.experts.steps import Steps

ALIGNMENT = 8
"""`grouped_mm` wants rows of a multiple of 16 bytes."""


def has_grouped_mm(dtype: torch.dtype, capability: tuple[int, int], experts: int, widths: Sequence[int]) -> bool:
    is_aligned = all(width % ALIGNMENT == 0 for width in widths)
    return dtype == torch.bfloat16 and capability >= (8, 0) and experts < 1024 and is_aligned


@dataclass(frozen=True)
class GroupedBackend:
    steps: type[Steps] = Steps
    dequantize: Callable[[QuantizedStack], Tensor] = with_torch

    @staticmethod
    def suits(hidden: Tensor, stacks: Stacks) -> bool:
        if not hidden.is_cuda:
            return False
        widths = [*stacks.up.shape[1:], *stacks.down.shape[1:]]
        return has_grouped_mm(hidden.dtype, torch.cuda.get_device_capability(hidden.device), len(stacks.up), widths)

    @staticmethod
    def with_aligned_ranks(stacks: Stacks) -> Stacks:
        """Pads LoRA's factors with zeros. Autograd takes the padding off their gradients."""
        padded: dict[str, Tensor] = {}
        for name in ("up", "down"):
            a = getattr(stacks, f"{name}_a")
            b = getattr(stacks, f"{name}_b")
            if a is not None and (missing := -a.shape[1] % ALIGNMENT):
                padded |= {f"{name}_a": F.pad(a, (0, 0, 0, missing)), f"{name}_b": F.pad(b, (0, missing))}
        return stacks._replace(**padded)

    def forward(self, hidden: Tensor, choices: Choices, stacks: Stacks, spec: ExpertsSpec) -> tuple[Tensor, list[Any]]:
        up, down = Projection.both(stacks, spec)
        routes, routing_weights, places = _sort(choices, len(stacks.up), hidden.dtype)
        steps = self.steps(spec.activation)
        gemms = GroupedGemms(routes, self.dequantize)
        preact = up.forward(gemms.matmul, steps.gather(hidden, routes.tokens))
        if stacks.up_bias is not None:
            preact.add_(stacks.up_bias[routes.experts])
        kept = [routing_weights, places, preact, *routes[:4]]
        if not spec.needs_output:
            return torch.empty_like(hidden), kept
        result = down.forward(gemms.matmul, steps.activate(preact, routing_weights))
        if stacks.down_bias is not None:
            result.addcmul_(routing_weights, stacks.down_bias[routes.experts])
        return steps.combine(result, places), kept

    def backward(
        self, grad_output: Tensor, hidden: Tensor, kept: Sequence[Any], stacks: Stacks, spec: ExpertsSpec
    ) -> tuple[Tensor | None, Tensor]:
        up, down = Projection.both(stacks, spec)
        up_bias_grad, down_bias_grad = spec.main_grads[2:4]
        routing_weights, places, preact, slots, tokens, experts, ends = kept
        steps = self.steps(spec.activation)
        gemms = GroupedGemms(Routes(slots, tokens, experts, ends, places.shape[1]), self.dequantize)

        grad_result = steps.gather(grad_output, tokens)
        grad_weighted = down.backward(gemms.matmul, grad_result)
        weighted, grad_preact, grad_routing = steps.activate_backward(preact, routing_weights, grad_weighted)
        del grad_weighted
        if stacks.down_bias is not None:
            grad_routing += (grad_result * stacks.down_bias[experts]).sum(1, dtype=torch.float32)
        down.add_gradients(gemms.matmul, gemms.add_gradient, weighted, grad_result)
        if down_bias_grad is not None:
            down_bias_grad.add_all(gemms.sum_by_expert(grad_result * routing_weights))

        grad_input = steps.combine(up.backward(gemms.matmul, grad_preact), places) if spec.needs_grad_input else None
        if any(up.main_grads):
            up.add_gradients(gemms.matmul, gemms.add_gradient, steps.gather(hidden, tokens), grad_preact)
        if up_bias_grad is not None:
            up_bias_grad.add_all(gemms.sum_by_expert(grad_preact))
        return grad_input, grad_routing[places].masked_fill_(places < 0, 0)


def _sort(choices: Choices, experts: int, dtype: torch.dtype) -> tuple[Routes, Tensor, Tensor]:
    """The routes, their weights [count, 1], and each choice's row among them or -1: [tokens, k].

    `grouped_mm` may leave an empty group's gradient unwritten, and so the rows past its last group. So every expert
    gets one row more, and the last also takes the slots that have no expert. All those rows have a weight of zero.
    """
    index = choices.top_k_index
    (tokens, k) = index.shape
    device = index.device
    chosen = torch.cat([index.flatten(), torch.arange(experts, dtype=index.dtype, device=device)])
    routes = Routes.sort(chosen[:, None], experts, None if choices.routed is None else choices.routed + experts)
    has_expert = routes.experts < experts
    weights = F.pad(choices.top_k_weights.flatten(), (0, experts))[routes.slots].to(dtype) * has_expert
    places = routes.slots.new_full((len(chosen),), -1)
    places.scatter_(0, routes.slots, torch.arange(len(routes.slots), device=device).where(has_expert, -1))
    routes.ends[-1:].fill_(len(routes.slots))
    routes = routes._replace(
        tokens=(routes.slots // k).clamp_(max=tokens - 1), experts=routes.experts.clamp(max=experts - 1), k=k
    )
    return routes, weights[:, None], places[: tokens * k].view(tokens, k)
