"""Counts whatever part of the user's data is not used as it stands."""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import IntEnum

from sennit.errors import DataError

MOST_KINDS = 40
"""A note may hold a column's name, and rows may have any number of those."""


class Rules(IntEnum):
    """How data is read. A stored run keeps the rules that it began with, and so its tokens and its losses."""

    OF_DB1F3CF = 1
    OF_87F6B22 = 2
    CURRENT = 3


class Notes:
    def __init__(self, rules: Rules = Rules.CURRENT) -> None:
        self.counts: Counter[str] = Counter()
        self.rules = rules
        self.lenient = rules is Rules.OF_DB1F3CF
        self.is_current = rules is Rules.CURRENT

    def add(self, what: str, count: int = 1) -> None:
        if count:
            self.counts[what if what in self.counts or len(self.counts) < MOST_KINDS else "other unused parts"] += count

    def add_each(self, kinds: Iterable[str]) -> None:
        """Once for each kind that a row has."""
        for what in dict.fromkeys(kinds):
            self.add(what)

    def refuse(self, error: DataError, what: str) -> None:
        """For a refusal that the older rules did not have. If it returns, the caller goes on as those did."""
        if not self.lenient:
            raise error
        self.add(what)


def listed(counts: Mapping[str, int]) -> str:
    return "".join(f" {what[0].upper()}{what[1:]}: {count:,}." for what, count in counts.items())
