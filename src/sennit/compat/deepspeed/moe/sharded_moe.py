"""DeepSpeed's gate functions. Each returns `(aux_loss, combine_weights, dispatch_mask, counts)`.

The masks are [tokens, experts, capacity]. Training does not use them.
"""

import torch
import torch.distributed as dist

from sennit.compat.deepspeed.moe.routing import Gating, capacity_of, places_by_round, route_top1, route_top2, route_topk
from sennit.moe.routers import queue_places

Masks = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def top1gating(
    logits: torch.Tensor,
    capacity_factor: float,
    min_capacity: int,
    used_token: torch.Tensor | None = None,
    noisy_gate_policy: str | None = None,
    drop_tokens: bool = True,
    use_rts: bool = True,
    ep_group: dist.ProcessGroup | None = None,
    *,
    use_tutel: bool = False,
) -> Masks:
    """A full expert keeps a random set of its tokens with `use_rts`, and otherwise the first."""
    capacity = capacity_of(logits, 1, capacity_factor, min_capacity)
    gate = route_top1(logits, capacity if drop_tokens else None, used_token, noisy_gate_policy, use_rts)
    if not drop_tokens:
        capacity = min(_busiest(gate, ep_group), len(logits))
    return _as_masks(gate, queue_places(gate.top_k_index), capacity)


def top2gating(
    logits: torch.Tensor,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: dist.ProcessGroup | None = None,
    top2_2nd_expert_sampling: bool = True,
) -> Masks:
    """A full expert drops second choices before first ones."""
    capacity = capacity_of(logits, 2, capacity_factor, min_capacity)
    gate = route_top2(logits, capacity if drop_tokens else None, top2_2nd_expert_sampling)
    return _as_masks(gate, places_by_round(gate.top_k_index), capacity if drop_tokens else _busiest(gate, ep_group))


def topkgating(
    logits: torch.Tensor,
    k: int,
    capacity_factor: float,
    min_capacity: int,
    drop_tokens: bool = True,
    ep_group: dist.ProcessGroup | None = None,
    drop_policy: str = "probs",
) -> Masks:
    """A full expert keeps its likeliest tokens with "probs", and the first with "position"."""
    capacity = capacity_of(logits, k, capacity_factor, min_capacity)
    gate = route_topk(logits, k, capacity if drop_tokens else None, drop_policy)
    return _as_masks(gate, queue_places(gate.top_k_index), capacity if drop_tokens else _busiest(gate, ep_group))


def _busiest(gate: Gating, group: dist.ProcessGroup | None) -> int:
    most = gate.counts.max()
    if group is not None and dist.get_world_size(group) > 1:
        dist.all_reduce(most, op=dist.ReduceOp.MAX, group=group)
    return int(most)


def _as_masks(gate: Gating, places: torch.Tensor, capacity: int) -> Masks:
    aux_loss, choices, top_k_weights, counts = gate
    kept = (choices < len(counts)).nonzero(as_tuple=True)
    weights = top_k_weights.new_zeros(len(choices), len(counts), capacity)
    weights.index_put_((kept[0], choices[kept], places[kept]), top_k_weights[kept])
    return aux_loss, weights, weights.bool(), counts
