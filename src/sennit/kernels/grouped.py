"""The CUDA path: all experts in one grouped product, with no wait for the host."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from sennit.errors import OptionError
from sennit.kernels.parts import GradientSink, Recipe, Routes, Stacks
from sennit.kernels.projection import Projection
from sennit.kernels.steps import Steps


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
    hidden: torch.Tensor, shares: torch.Tensor, routes: Routes, stacks: Stacks, recipe: Recipe
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    up, down = Projection.both(stacks, recipe)
    routes, shares, _ = _absorb_strays(routes, shares)
    steps, times = _steps(recipe), partial(F.grouped_mm, offs=routes.ends)
    first = up.forward(times, steps.gather(hidden, routes.tokens))
    if stacks.up_bias is not None:
        first += stacks.up_bias[routes.experts]
    result = down.forward(times, steps.activate(first, shares))
    if stacks.down_bias is not None:
        result.addcmul_(shares, stacks.down_bias[routes.experts])
    return steps.combine(result, _places(routes, len(hidden))), [first]


def backward(
    to_output: torch.Tensor,
    hidden: torch.Tensor,
    shares: torch.Tensor,
    firsts: Sequence[torch.Tensor],
    routes: Routes,
    stacks: Stacks,
    recipe: Recipe,
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = Projection.both(stacks, recipe)
    up_bias_sink, down_bias_sink = recipe.sinks[2:4]
    routes, shares, is_routed = _absorb_strays(routes, shares)
    steps, times = _steps(recipe), partial(F.grouped_mm, offs=routes.ends)

    def add_product(sink: GradientSink, left: torch.Tensor, right: torch.Tensor) -> None:
        sink.submit(lambda: sink.add_all(times(left.T, right)))

    def sum_by_expert(rows: torch.Tensor) -> torch.Tensor:
        offsets = F.pad(routes.ends, (1, 0))
        return torch.segment_reduce(rows.float(), "sum", offsets=offsets, unsafe=True, initial=0)

    to_result = steps.gather(to_output, routes.tokens)
    to_weighted = down.backward(times, to_result)
    weighted, to_first, to_shares = steps.activate_backward(firsts[0], shares, to_weighted)
    if stacks.down_bias is not None:
        to_shares += (to_result * stacks.down_bias[routes.experts]).sum(1, dtype=torch.float32)
    down.add_gradients(times, add_product, weighted, to_result)
    if down_bias_sink is not None:
        down_bias_sink.add_all(sum_by_expert(to_result * shares))
    to_hidden = steps.combine(up.backward(times, to_first), _places(routes, len(hidden)))
    if any(up.sinks):
        up.add_gradients(times, add_product, steps.gather(hidden, routes.tokens), to_first)
    if up_bias_sink is not None:
        up_bias_sink.add_all(sum_by_expert(to_first))
    return to_hidden, to_shares * is_routed


def _steps(recipe: Recipe) -> Steps:
    if recipe.kernels == "torch":
        return Steps(recipe.activation)
    from sennit.kernels.triton_steps import TritonSteps

    return TritonSteps(recipe.activation)


def _absorb_strays(routes: Routes, shares: torch.Tensor) -> tuple[Routes, torch.Tensor, torch.Tensor]:
    """Gives slots that have no expert to the last one, at weight zero. grouped_mm would leave their rows unwritten."""
    last = len(routes.ends) - 1
    is_routed = routes.experts <= last
    ends = F.pad(routes.ends[:-1], (0, 1), value=len(routes.slots))
    return routes._replace(experts=routes.experts.clamp(max=last), ends=ends), shares * is_routed[:, None], is_routed


def _places(routes: Routes, tokens: int) -> torch.Tensor:
    """Each choice's row among the sorted ones, or -1: [tokens, k]."""
    places = routes.slots.new_full((tokens * routes.k,), -1)
    return places.scatter_(0, routes.slots, torch.arange(len(routes.slots), device=places.device)).view(tokens, -1)
