"""The arithmetic of load: counts, and the Switch loss."""

import torch


def count_choices(top_k_index: torch.Tensor, is_token: torch.Tensor, experts: int) -> torch.Tensor:
    """Tokens for each expert, as integers. Choices past the last expert are left out."""
    counts = torch.zeros(experts + 1, dtype=torch.int64, device=top_k_index.device)
    ones = is_token[:, None].expand_as(top_k_index).long()
    return counts.scatter_add_(0, top_k_index.clamp(max=experts).flatten(), ones.flatten())[:-1]


def switch_loss(counts: torch.Tensor, summed_probabilities: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """E * sum(f * P), for the experts' shares f of the choices and P of the probability. 0 if there is no token."""
    return len(counts) * (counts / counts.sum().clamp(min=1) * (summed_probabilities / tokens.clamp(min=1))).sum()
