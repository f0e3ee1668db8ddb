"""Which rank does what. Plain arithmetic, so it needs no process group."""

from dataclasses import KW_ONLY, dataclass

from sennit.errors import LayoutError
from sennit.options import Options, one_of, require_count


@dataclass(frozen=True)
class Layout:
    ranks: int
    _: KW_ONLY
    ep: int = 1

    def __post_init__(self) -> None:
        require_count("ranks", self.ranks)
        require_count("ep", self.ep)
        if self.ranks % self.ep:
            raise LayoutError(
                f"ep={self.ep} does not divide {self.ranks} ranks. Use ep={one_of(divisors(self.ranks))}."
            )

    @classmethod
    def of(cls, ranks: int, options: Options) -> "Layout":
        return cls(ranks, ep=options.ep)

    def groups(self, axis: str) -> list[list[int]]:
        everyone = list(range(self.ranks))
        if axis == "ep":
            return [everyone[start : start + self.ep] for start in range(0, self.ranks, self.ep)]
        if axis == "replica":
            return [everyone[start :: self.ep] for start in range(self.ep)]
        return [everyone]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def even_share(total: int, parts: int, index: int) -> range:
    """The `index`-th of `parts` runs that cover `total` items. Their lengths differ by one at most, longest first."""
    length, longer = divmod(total, parts)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))
