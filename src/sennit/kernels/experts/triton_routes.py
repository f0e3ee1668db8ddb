"""The experts' bookkeeping in Triton. Each kernel replaces about ten small operators, whose cost is their launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.experts.operands import sort_keys
from sennit.kernels.triton_rows import WITH_FMA

BLOCK = 512


class SortedSlots(NamedTuple):
    """The (token, choice) slots, sorted by expert."""

    slots: Tensor  # [count], places in the flattened [tokens, k]
    places: Tensor  # [tokens, k], each choice's row among the sorted ones, or -1 if it has no expert here
    bounds: Tensor  # [experts + 1], where each expert's rows begin, and where the last one's end

    @classmethod
    def of(cls, top_k_index: Tensor, experts: int, routed: int | None) -> "SortedSlots":
        chosen, slots = sort_keys(top_k_index, experts).sort(stable=True)
        places = torch.empty(top_k_index.shape, dtype=torch.int32, device=slots.device)
        bounds = torch.empty(experts + 1, dtype=torch.int32, device=slots.device)
        grid = (triton.cdiv(max(len(slots), experts + 1), BLOCK),)
        _locate[grid](chosen, slots, places, bounds, len(slots), experts, BLOCK, **WITH_FMA)
        return cls(slots if routed is None else slots[:routed], places, bounds)

    def routing_gradient(self, terms: Tensor, of_bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """[tokens, k]: for each choice, the sum of its row of `terms` and of `of_bias`, which is [count, 1]."""
        result = torch.empty(self.places.shape, dtype=dtype, device=terms.device)
        total = result.numel()
        grid = (triton.cdiv(total, BLOCK),)
        _sum_terms[grid](terms, of_bias, self.places, result, total, terms.shape[1], BLOCK, **WITH_FMA)
        return result


@triton.jit(do_not_specialize=["total", "experts"])
def _locate(
    chosen: tl.tensor,  # [total], sorted
    slots: tl.tensor,  # [total]
    places: tl.tensor,  # [total]
    bounds: tl.tensor,  # [experts + 1]
    total: int,
    experts: int,
    BLOCK: tl.constexpr,
) -> None:
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    has_expert = tl.load(chosen + own, own < total, 0) < experts
    tl.store(places + tl.load(slots + own, own < total, 0), tl.where(has_expert, own, -1), own < total)
    if tl.program_id(0) * BLOCK <= experts:
        # A binary search for how many choices are for earlier experts.
        earlier = tl.zeros((BLOCK,), tl.int32)
        step = total
        while step > 0:
            half = (step + 1) // 2
            is_inside = earlier + half <= total
            is_earlier = is_inside & (tl.load(chosen + earlier + half - 1, is_inside, 0) < own)
            earlier += tl.where(is_earlier, half, 0)
            step //= 2
        tl.store(bounds + own, earlier, own <= experts)


@triton.jit(do_not_specialize=["total"])
def _sum_terms(
    terms: tl.tensor,  # [count, TERMS]
    of_bias: tl.tensor,  # [count], or None
    places: tl.tensor,  # [total]
    result: tl.tensor,  # [total]
    total: int,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + own, own < total, -1).to(tl.int64)
    gradient = tl.zeros((BLOCK,), tl.float32)
    for term in range(TERMS):
        gradient += tl.load(terms + place * TERMS + term, place >= 0, 0)
    if of_bias is not None:
        gradient += tl.load(of_bias + place, place >= 0, 0).to(tl.float32)
    tl.store(result + own, gradient, own < total)
