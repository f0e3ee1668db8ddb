"""The table that says which rank holds each expert."""

from collections.abc import Sequence

import torch

from sennit.layout import even_share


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
        self._table = torch.tensor(homes, device="cpu")

    @classmethod
    def even(cls, experts: int, ranks: int) -> "Placement":
        return cls([even_share(experts, ranks, rank) for rank in range(ranks)])

    def runs(self, rank: int) -> list[range]:
        return [range(expert, expert + 1) for expert in self.held[rank]]

    def locate(self, choices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rank and the slot of each choice. A choice past the last expert gets a rank and a slot past the last."""
        self._table = self._table.to(choices.device)
        homes = self._table[choices.clamp(max=self.experts)]
        return homes[..., 0], homes[..., 1]
