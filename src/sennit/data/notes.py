"""Counts whatever part of the user's data is not used as it stands."""

from collections import Counter
from collections.abc import Iterable, Mapping

MOST_KINDS = 40
"""A note may hold a column's name, and rows may have any number of those."""


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, what: str, count: int = 1) -> None:
        if count:
            self.counts[what if what in self.counts or len(self.counts) < MOST_KINDS else "other unused parts"] += count

    def add_each(self, kinds: Iterable[str]) -> None:
        """Once for each kind that a row has."""
        for what in dict.fromkeys(kinds):
            self.add(what)


def listed(counts: Mapping[str, int]) -> str:
    return "".join(f" {what[0].upper()}{what[1:]}: {count:,}." for what, count in counts.items())
