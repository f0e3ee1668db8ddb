"""The CUDA path: all experts in one grouped product, with no wait for the host."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch

from sennit.errors import OptionError
from sennit.kernels.experts.grouped_products import GroupedProducts
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.projection import Projection
from sennit.kernels.experts.steps import Steps

MakeProducts = Callable[[Routes, Steps], GroupedProducts]


def require_triton(device: torch.device, precision: str) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        raise OptionError(
            f"kernels='triton' needs a CUDA GPU of compute capability 8.0 or more, and {device} is not one. "
            "Use kernels='torch'."
        )
    if precision != "bf16":
        raise OptionError(
            f"kernels='triton' serves only bf16, not {precision}. Use precision='bf16' or kernels='torch'."
        )
    if find_spec("triton") is None:
        raise OptionError("kernels='triton' needs Triton. Install sennit[triton], or use kernels='torch'.")


def supports(hidden: torch.Tensor, routes: Routes, stacks: Stacks) -> bool:
    # grouped_mm has a kernel only for bf16, wants rows of a multiple of 16 bytes, and takes under 1,024 groups.
    aligned = all(width % 8 == 0 for stack in stacks if stack is not None for width in stack.shape[1:])
    has_work = len(routes.slots) > 0 and 0 < len(stacks.up) < 1024
    if not (hidden.is_cuda and hidden.dtype == torch.bfloat16 and aligned and has_work):
        return False
    return torch.cuda.get_device_capability(hidden.device) >= (8, 0)


def forward(
    hidden: torch.Tensor,
    routing_weights: torch.Tensor,
    routes: Routes,
    stacks: Stacks,
    spec: ExpertsSpec,
    make_products: MakeProducts = GroupedProducts,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    up, down = Projection.both(stacks, spec)
    routes, routing_weights, _ = _absorb_strays(routes, routing_weights)
    steps = _steps(spec)
    products = make_products(routes, steps)
    if not spec.needs_output:
        return torch.zeros_like(hidden), [products.preact(up, stacks.up_bias, hidden)]
    preact, weighted = products.up_and_activate(up, stacks.up_bias, hidden, routing_weights)
    result = down.forward(products.times, weighted)
    del weighted
    if stacks.down_bias is not None:
        result.addcmul_(routing_weights, stacks.down_bias[routes.experts])
    return steps.combine(result, _places(routes, len(hidden))), [preact]


def backward(
    grad_output: torch.Tensor,
    hidden: torch.Tensor,
    routing_weights: torch.Tensor,
    preacts: Sequence[torch.Tensor],
    routes: Routes,
    stacks: Stacks,
    spec: ExpertsSpec,
    make_products: MakeProducts = GroupedProducts,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    up, down = Projection.both(stacks, spec)
    up_bias_grad, down_bias_grad = spec.main_grads[2:4]
    routes, routing_weights, is_routed = _absorb_strays(routes, routing_weights)
    steps = _steps(spec)
    products = make_products(routes, steps)
    # A bias needs the rows as a tensor, which `rows_of` does not promise.
    is_biased = stacks.down_bias is not None
    grad_result = steps.gather(grad_output, routes.tokens) if is_biased else products.rows_of(grad_output)
    weighted, grad_preact, grad_routing = products.down_and_activate_backward(
        down, grad_result, preacts[0], routing_weights
    )
    if stacks.down_bias is not None:
        grad_routing += (grad_result * stacks.down_bias[routes.experts]).sum(1, dtype=torch.float32)
    down.add_gradients(products.times, products.add_product, weighted, grad_result)
    if down_bias_grad is not None:
        down_bias_grad.add_all(products.sum_by_expert(grad_result * routing_weights))
    grad_input = None
    if spec.needs_grad_input:
        grad_input = steps.combine(up.backward(products.times, grad_preact), _places(routes, len(hidden)))
    if any(up.main_grads):
        up.add_gradients(products.times, products.add_product, products.rows_of(hidden), grad_preact)
    if up_bias_grad is not None:
        up_bias_grad.add_all(products.sum_by_expert(grad_preact))
    return grad_input, grad_routing * is_routed


def _steps(spec: ExpertsSpec) -> Steps:
    if spec.kernels == "torch":
        return Steps(spec.activation)
    from sennit.kernels.experts.triton_steps import TritonSteps

    return TritonSteps(spec.activation)


def _absorb_strays(routes: Routes, routing_weights: torch.Tensor) -> tuple[Routes, torch.Tensor, torch.Tensor]:
    """Slots that have no expert get a weight of zero, and look their bias up in the last expert's."""
    last = len(routes.ends) - 1
    is_routed = routes.experts <= last
    return routes._replace(experts=routes.experts.clamp(max=last)), routing_weights * is_routed[:, None], is_routed


def _places(routes: Routes, tokens: int) -> torch.Tensor:
    """Each choice's row among the sorted ones, or -1: [tokens, k]."""
    places = routes.slots.new_full((tokens * routes.k,), -1)
    places.scatter_(0, routes.slots, torch.arange(len(routes.slots), device=places.device))
    return places.view(tokens, routes.k)
