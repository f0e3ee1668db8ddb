"""DeepSpeed's three ways of choosing experts, on indices. They differ in loss, in order of dropping and in weights."""

from typing import NamedTuple

import torch

from sennit.errors import OptionError
from sennit.moe.counting import count_choices
from sennit.moe.routers import queue_places
from sennit.options import require_choice, require_count, require_number

NOISE_POLICIES = (None, "None", "Jitter", "RSample")


class Gating(NamedTuple):
    aux_loss: torch.Tensor
    top_k_index: torch.Tensor  # [tokens, k], marked as `sennit.moe.experts` says
    top_k_weights: torch.Tensor  # [tokens, k], 0 for a choice that goes to no expert
    counts: torch.Tensor  # [experts], before dropping


def check_gate(experts: int, k: int, capacity_factor: float, min_capacity: int) -> None:
    require_count("k", k)
    require_number("capacity_factor", capacity_factor)
    require_count("min_capacity", min_capacity, least=0)
    if k > experts:
        raise OptionError(f"k={k} is more than the {experts} experts. Use a k from 1 to {experts}.")


def capacity_of(logits: torch.Tensor, k: int, capacity_factor: float, min_capacity: int) -> int:
    tokens, experts = logits.shape
    check_gate(experts, k, capacity_factor, min_capacity)
    # In fp32, as in DeepSpeed: next to a whole number, the rounding decides.
    even_share = torch.tensor(capacity_factor * k, dtype=torch.float32, device="cpu") * (tokens / experts)
    return max(int(even_share.ceil()), min_capacity)


def route_top1(
    logits: torch.Tensor, capacity: int | None, used_token: torch.Tensor | None, noise: str | None, at_random: bool
) -> Gating:
    require_choice("noisy_gate_policy", noise, NOISE_POLICIES)
    scores = logits.float().softmax(dim=1)
    experts = logits.shape[1]
    best = (_with_gumbel_noise(logits) if noise == "RSample" else scores).argmax(dim=1, keepdim=True)
    weights = scores.gather(1, best)
    if used_token is not None:
        best = best.masked_fill(used_token.reshape(-1, 1) == 0, 2 * experts)
    choices = best
    if capacity is not None:
        choices = _drop(best, queue_places(best, torch.rand_like(weights) if at_random else None), capacity, experts)
    return Gating(_balance(scores, best), choices, weights * (choices < experts), _count(best, experts))


def route_top2(logits: torch.Tensor, capacity: int | None, sample_second: bool) -> Gating:
    scores = logits.float().softmax(dim=1)
    experts = logits.shape[1]
    first = scores.argmax(dim=1, keepdim=True)
    ratings = _with_gumbel_noise(logits) if sample_second else logits.detach()
    choices = best = torch.cat([first, ratings.scatter(1, first, -torch.inf).argmax(dim=1, keepdim=True)], dim=1)
    if capacity is not None:
        choices = _drop(best, places_by_round(best), capacity, experts)
    return Gating(_balance(scores, first), choices, _kept_weights(scores, choices), _count(best, experts))


def route_topk(logits: torch.Tensor, k: int, capacity: int | None, drop_policy: str) -> Gating:
    require_choice("drop_policy", drop_policy, ("probs", "position"))
    scores = logits.float().softmax(dim=1)
    experts = logits.shape[1]
    likelihoods, best = scores.detach().topk(k)
    choices = best
    if capacity is not None:
        choices = _drop(best, queue_places(best, likelihoods if drop_policy == "probs" else None), capacity, experts)
    return Gating(_balance(scores, best), choices, _kept_weights(scores, choices), _count(best, experts))


def places_by_round(choices: torch.Tensor) -> torch.Tensor:
    """All first choices queue before any second one."""
    return queue_places(choices.T.contiguous()).T


def _drop(choices: torch.Tensor, places: torch.Tensor, capacity: int, experts: int) -> torch.Tensor:
    return choices + experts * ((places >= capacity) & (choices < experts))


def _kept_weights(scores: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    experts = scores.shape[1]
    weights = scores.gather(1, choices % experts) * (choices < experts)
    return weights / weights.sum(dim=1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)


def _count(choices: torch.Tensor, experts: int) -> torch.Tensor:
    return count_choices(choices, choices[:, 0] < experts, experts)


def _balance(scores: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """The Switch loss. Unlike Sennit's own, its means run over unused tokens too."""
    tokens, experts = scores.shape
    return experts * (scores.sum(dim=0) / max(tokens, 1) * _count(choices, experts)).sum() / max(choices.numel(), 1)


def _with_gumbel_noise(logits: torch.Tensor) -> torch.Tensor:
    return logits.detach() - torch.empty_like(logits, dtype=torch.float32).exponential_().log()
