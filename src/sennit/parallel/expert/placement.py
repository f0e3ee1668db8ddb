"""The table that says which rank holds each expert."""

from collections.abc import Sequence

import numpy as np
import torch

from sennit.core.layout import even_share

Counts = tuple[tuple[int, ...], ...]
"""Some numbers of tokens for each MoE layer."""
LEAST_GAIN = 0.05
"""Experts move only if the busiest rank's load falls by this share."""
EVEN_ENOUGH = 1.02
"""The search ends once the busiest rank has this many times the mean. Further swaps would only fit noise."""


class Placement:
    def __init__(self, held: Sequence[Sequence[int]]) -> None:
        self.held = [list(experts) for experts in held]
        """For each rank, its experts in the order in which it stores them."""
        self.experts = sum(map(len, held))
        # The extra last entry is for choices that name no expert.
        homes = [(len(held), self.experts)] * (self.experts + 1)
        for rank, experts in enumerate(held):
            for slot, expert in enumerate(experts):
                homes[expert] = (rank, slot)
        self.homes = homes[:-1]
        """For each expert, its rank and its slot there."""
        self._table = torch.tensor(homes, device="cpu")

    @classmethod
    def even(cls, experts: int, ranks: int) -> "Placement":
        return cls([even_share(experts, ranks, rank) for rank in range(ranks)])

    def by_rank(self, load: Sequence[int]) -> tuple[int, ...]:
        """Each rank's sum of its experts' `load`."""
        return tuple(sum(load[expert] for expert in experts) for experts in self.held)

    def evened(self, load: Sequence[int]) -> "Placement":
        """A placement that spreads `load` better, or this very one if the gain is not worth a move.

        Experts only trade places, so each rank keeps its number of them, and one that stays keeps its slot.
        """
        tokens = np.array(load, dtype=np.int64)
        totals = np.array(self.by_rank(load), dtype=np.int64)
        ranks = np.array([rank for rank, _ in self.homes])
        best_ranks = ranks.copy()
        best = totals.max()
        before = totals.max()
        while best > EVEN_ENOUGH * totals.mean() and _swap_from_busiest(tokens, ranks, totals):
            # Of two ranks that are equally busy, relieving one alone gains nothing.
            if totals.max() < best:
                best_ranks = ranks.copy()
                best = totals.max()
        if best == before or best > (1 - LEAST_GAIN) * before:
            return self
        held = []
        for rank, experts in enumerate(self.held):
            arrivals = (expert for expert in np.flatnonzero(best_ranks == rank).tolist() if expert not in experts)
            held.append([expert if best_ranks[expert] == rank else next(arrivals) for expert in experts])
        return Placement(held)

    def locate(self, top_k_index: torch.Tensor) -> torch.Tensor:
        """Each choice's rank and slot: [..., 2]. A choice past the last expert gets a rank and a slot past the last."""
        self._table = self._table.to(top_k_index.device, non_blocking=True)
        return self._table[top_k_index.clamp(max=self.experts)]


def _swap_from_busiest(tokens: np.ndarray, ranks: np.ndarray, totals: np.ndarray) -> bool:
    """Makes, in `ranks` and `totals`, the swap that leaves the busier of its two ranks least busy, if any helps."""
    busiest = totals.argmax()
    mine = np.flatnonzero(ranks == busiest)
    shifts = tokens[mine, None] - tokens  # [the busiest rank's experts, all experts]
    peaks = np.maximum(totals[busiest] - shifts, totals[ranks] + shifts)
    place, other = divmod(int(peaks.argmin()), len(tokens))
    if peaks[place, other] >= totals[busiest]:
        return False
    totals[busiest] -= shifts[place, other]
    totals[ranks[other]] += shifts[place, other]
    ranks[mine[place]] = ranks[other]
    ranks[other] = busiest
    return True


def add_counts(first: Counts, second: Counts) -> Counts:
    return tuple(tuple(map(sum, zip(*layer, strict=True))) for layer in zip(first, second, strict=True))
