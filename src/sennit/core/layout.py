"""Which rank does what. Plain arithmetic, so it needs no process group."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from sennit.errors import LayoutError
from sennit.options import AXES, Options, one_of, require_count

GRID = (*AXES, "cp")


@dataclass(frozen=True)
class Layout:
    """Ranks on a grid with the axes "pp", "dp", "cp" and "tp". The last axis in `order` is the one between neighbours.

    Ranks that differ only along "dp" and "cp" hold the same dense weights ("dp_cp"). Experts see the ranks of a stage
    another way: as groups of `ep` neighbours ("ep"), which are copies of each other ("replica").
    """

    ranks: int
    _: KW_ONLY
    ep: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    order: Sequence[str] = AXES

    def __post_init__(self) -> None:
        for name in ("ranks", "ep", "tp", "pp", "cp"):
            require_count(name, getattr(self, name))
        stage = "ranks" if self.pp == 1 else f"ranks, which each of the {self.pp} stages has"
        in_stage = self.ranks // self.pp
        for name, ranks, whose in (
            *(("pp", self.ranks, "ranks"), ("tp", in_stage, stage), ("ep", in_stage, stage)),
            ("cp", in_stage // self.tp, stage if self.tp == 1 else f"groups of tp={self.tp} in a stage"),
        ):
            if ranks % (degree := getattr(self, name)):
                raise LayoutError(
                    f"{name}={degree} does not divide {ranks} {whose}. Use {name}={one_of(divisors(ranks))}."
                )
        order = tuple(self.order or ())
        if self.cp > 1 and order and "cp" not in order:
            at = order.index("dp") + 1 if "dp" in order else order.index("tp") if "tp" in order else len(order)
            order = (*order[:at], "cp", *order[at:])
        needed = [axis for axis in GRID if self.size(axis) > 1]
        if not (set(needed) <= set(order) <= set(GRID) and 0 < len(order) == len(set(order))):
            raise LayoutError(
                f"order={self.order!r} must name each axis that has several ranks once, and may name the others. "
                f"Use an order of {AXES}."
            )
        object.__setattr__(self, "order", order)

    @classmethod
    def of(cls, ranks: int, options: Options) -> "Layout":
        return cls(ranks, ep=options.ep, tp=options.tp, pp=options.pp, cp=options.cp, order=options.order)

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    def size(self, axis: str) -> int:
        """How many ranks a group along `axis` has."""
        sizes = {"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.tp, "ep": self.ep}
        sizes |= {"dp_cp": self.dp * self.cp, "replica": self.ranks // (self.pp * self.ep)}
        if axis not in sizes:
            raise LayoutError(f"There is no axis {axis!r}. Use {one_of(map(repr, sizes))}.")
        return sizes[axis]

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """The rank's place on the grid, in `order`."""
        return tuple(self._place(axis, rank) for axis in self.order)

    def groups(self, axis: str) -> list[list[int]]:
        """All groups along `axis`. Each rank is in exactly one."""
        size = self.size(axis)
        if axis in GRID:
            stride = self._stride(axis)
            firsts = (rank for rank in range(self.ranks) if rank // stride % size == 0)
            return [list(range(first, first + size * stride, stride)) for first in firsts]
        stages = [sorted(ranks) for ranks in zip(*self.groups("pp"), strict=True)]
        if axis == "dp_cp":
            places = range(self.tp)
            return [[rank for rank in ranks if self._place("tp", rank) == at] for ranks in stages for at in places]
        if axis == "ep":
            return [ranks[start : start + size] for ranks in stages for start in range(0, len(ranks), size)]
        return [ranks[start :: self.ep] for ranks in stages for start in range(self.ep)]

    def group(self, axis: str, rank: int) -> list[int]:
        self._require(rank)
        return next(group for group in self.groups(axis) if rank in group)

    def stage(self, rank: int) -> int:
        return self._place("pp", rank)

    def neighbours(self, rank: int) -> tuple[int | None, int | None]:
        """The ranks of the stage before and the stage after. None at an end of the pipeline."""
        line = [None, *self.group("pp", rank), None]
        return line[self.stage(rank)], line[self.stage(rank) + 2]

    def layers(self, rank: int, count: int, cut: Sequence[int] | None = None) -> list[int]:
        """Which of a model's `count` layers the rank holds.

        `cut` has the number of layers of each stage. With more stages than `pp`, they go round the ranks in turn.
        """
        stages = cut_layers(count, len(cut) if cut and len(cut) % self.pp == 0 else self.pp, cut)
        return [layer for layers in stages[self.stage(rank) :: self.pp] for layer in layers]

    def __str__(self) -> str:
        experts = {rank: group.index(rank) for group in self.groups("ep") for rank in group}
        rows = [("rank", *self.order, "ep")]
        rows += [tuple(map(str, (rank, *self.coordinates(rank), experts[rank]))) for rank in range(self.ranks)]
        degrees = " x ".join(f"{axis}={self.size(axis)}" for axis in self.order)
        title = f"{self.ranks} ranks: {degrees}, experts over ep={self.ep}"
        return "\n".join([title, *("".join(cell.rjust(6) for cell in row) for row in rows)])

    def _stride(self, axis: str) -> int:
        later = self.order[self.order.index(axis) + 1 :] if axis in self.order else ()
        return math.prod(map(self.size, later))

    def _place(self, axis: str, rank: int) -> int:
        self._require(rank)
        return rank // self._stride(axis) % self.size(axis)

    def _require(self, rank: int) -> None:
        if rank not in range(self.ranks):
            raise LayoutError(f"There is no rank {rank!r}. Use one from 0 to {self.ranks - 1}.")


def cut_layers(count: int, stages: int, cut: Sequence[int] | None = None) -> list[range]:
    """The layers of each stage. By default as even as can be, with the fewest last, where the head is."""
    if count < stages:
        raise LayoutError(f"{count} layers are too few for {stages} stages. Use at most {count} stages.")
    even = even_lengths(count, stages)
    if cut is not None and (len(cut) != stages or sum(cut) != count or min(cut) < 1):
        raise LayoutError(
            f"cut={list(cut)} must give each of {stages} stages 1 or more layers, {count} in all. Use one like {even}."
        )
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(cut or even, initial=0))]


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def even_share(total: int, parts: int, index: int) -> range:
    """The `index`-th of `parts` runs that cover `total` items. Their lengths differ by one at most, longest first."""
    length, longer = divmod(total, parts)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


def even_lengths(total: int, parts: int) -> list[int]:
    return [len(even_share(total, parts, index)) for index in range(parts)]
