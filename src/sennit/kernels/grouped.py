"""The CUDA path: all experts in one grouped product, with no wait for the host."""

import torch
import torch.nn.functional as F

from sennit.kernels.parts import GradientSink, Recipe, Routes, Stacks


def supports(hidden: torch.Tensor, routes: Routes, stacks: Stacks) -> bool:
    # grouped_mm has a kernel only for bf16, wants rows of a multiple of 16 bytes, and takes under 1,024 groups.
    aligned = all(width % 8 == 0 for width in (*stacks.up.shape[1:], *stacks.down.shape[1:]))
    has_work = len(routes.slots) > 0 and 0 < len(stacks.up) < 1024
    if not (hidden.is_cuda and hidden.dtype == torch.bfloat16 and aligned and has_work):
        return False
    return torch.cuda.get_device_capability(hidden.device) >= (8, 0)


def forward(
    hidden: torch.Tensor, shares: torch.Tensor, routes: Routes, stacks: Stacks, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = map(recipe.as_right_operand, stacks[:2])
    routes, shares, _ = _absorb_strays(routes, shares)
    first = F.grouped_mm(hidden.index_select(0, routes.tokens), up, offs=routes.ends)
    if stacks.up_bias is not None:
        first += stacks.up_bias[routes.experts]
    result = F.grouped_mm(recipe.activation(first).mul_(shares), down, offs=routes.ends)
    if stacks.down_bias is not None:
        result.addcmul_(shares, stacks.down_bias[routes.experts])
    return _combine(result, routes, len(hidden)), first


def backward(
    to_output: torch.Tensor,
    hidden: torch.Tensor,
    shares: torch.Tensor,
    first: torch.Tensor,
    routes: Routes,
    stacks: Stacks,
    recipe: Recipe,
) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = map(recipe.as_right_operand, stacks[:2])
    up_sink, down_sink, up_bias_sink, down_bias_sink = recipe.sinks
    routes, shares, is_routed = _absorb_strays(routes, shares)

    def add_product(sink: GradientSink, inputs: torch.Tensor, to_outputs: torch.Tensor) -> None:
        left, right = (inputs, to_outputs) if recipe.transposed else (to_outputs, inputs)
        sink.submit(lambda: sink.add_all(F.grouped_mm(left.T, right, offs=routes.ends)))

    def sum_by_expert(rows: torch.Tensor) -> torch.Tensor:
        offsets = F.pad(routes.ends, (1, 0))
        return torch.segment_reduce(rows.float(), "sum", offsets=offsets, unsafe=True, initial=0)

    to_result = to_output.index_select(0, routes.tokens)
    activated, pullback = recipe.activation.with_pullback(first)
    to_weighted = F.grouped_mm(to_result, down.mT, offs=routes.ends)
    to_shares = (to_weighted * activated).sum(1, dtype=torch.float32)
    if stacks.down_bias is not None:
        to_shares += (to_result * stacks.down_bias[routes.experts]).sum(1, dtype=torch.float32)
    if down_sink is not None:
        add_product(down_sink, activated * shares, to_result)
    if down_bias_sink is not None:
        down_bias_sink.add_all(sum_by_expert(to_result * shares))
    to_first = pullback(to_weighted.mul_(shares))
    to_hidden = _combine(F.grouped_mm(to_first, up.mT, offs=routes.ends), routes, len(hidden))
    if up_sink is not None:
        add_product(up_sink, hidden.index_select(0, routes.tokens), to_first)
    if up_bias_sink is not None:
        up_bias_sink.add_all(sum_by_expert(to_first))
    return to_hidden, to_shares * is_routed


def _absorb_strays(routes: Routes, shares: torch.Tensor) -> tuple[Routes, torch.Tensor, torch.Tensor]:
    """Gives slots that have no expert to the last one, at weight zero. grouped_mm would leave their rows unwritten."""
    last = len(routes.ends) - 1
    is_routed = routes.experts <= last
    ends = F.pad(routes.ends[:-1], (0, 1), value=len(routes.slots))
    return routes._replace(experts=routes.experts.clamp(max=last), ends=ends), shares * is_routed[:, None], is_routed


def _combine(rows: torch.Tensor, routes: Routes, tokens: int) -> torch.Tensor:
    """Sums each token's rows by gathering. Atomic adds would give another sum, and other routes, on recomputation."""
    places = torch.full((tokens * routes.k,), -1, device=rows.device)
    places[routes.slots] = torch.arange(len(rows), device=rows.device)
    places = places.view(tokens, routes.k)
    return F.embedding_bag(places.clamp(min=0), rows, mode="sum", per_sample_weights=(places >= 0).to(rows.dtype))
