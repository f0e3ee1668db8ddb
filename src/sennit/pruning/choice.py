"""Which experts of a layer stay.

A group-limited router, such as DeepSeek's, divides its experts into equal runs, picks the best runs for a token, and
then the best experts in those. It knows an expert's group only by its position. So each group keeps the same number,
in their old order, and every expert that stays is still in the group that it was trained in.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RouterShape:
    experts: int
    k: int
    """The experts that a token goes to."""
    groups: int = 1
    chosen_groups: int = 1
    """The groups that a token's experts may come from."""

    @property
    def sizes(self) -> range:
        """The smaller numbers of experts that leave equal groups, and a token `k` experts in its chosen groups."""
        least_in_group = -(-self.k // self.chosen_groups)
        return range(least_in_group * self.groups, self.experts, self.groups)

    def best(self, scores: Sequence[float], keep: int) -> list[int]:
        """The `keep` experts that stay, in rising order. Of two with the same score, the first stays."""
        assert keep in self.sizes and len(scores) == self.experts
        length = self.experts // self.groups
        kept = []
        for start in range(0, self.experts, length):
            ranked = sorted(range(start, start + length), key=lambda expert: -scores[expert])
            kept += ranked[: keep // self.groups]
        return sorted(kept)
