"""The part of a tensor that a rank holds."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    """For each dimension, the runs of indices that are held, in the order in which they are stored."""

    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls(tuple((range(length),) for length in shape))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(sum(map(len, runs)) for runs in self.runs)

    def indices(self, dim: int) -> list[int]:
        return [index for run in self.runs[dim] for index in run]

    def places(self, whole: Sequence[int], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each stored row starts in the flattened whole, and where each stored column is in its row."""
        ranges = self.runs or ((range(1),),)
        *leading, columns = (
            torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs or [range(0)]])
            for runs in ranges
        )
        starts = columns.new_zeros(1)
        for indices, next_length in zip(leading, whole[1:], strict=True):
            starts = (starts[:, None] + indices).flatten() * next_length
        return starts, columns

    def keep(self, dim: int, *wanted: range) -> "Region":
        """The part of this region at the `wanted` stored positions along `dim`."""
        kept: list[range] = []
        for positions in wanted:
            for run, start in _with_starts(self.runs[dim]):
                piece = run[max(positions.start - start, 0) : max(positions.stop - start, 0)]
                if piece and kept and kept[-1].stop == piece.start:
                    kept[-1] = range(kept[-1].start, piece.stop)
                elif piece:
                    kept.append(piece)
        return Region((*self.runs[:dim], tuple(kept), *self.runs[dim + 1 :]))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Each solid block: where it lies in the whole tensor, and where in the stored one."""
        for block in itertools.product(*map(_with_starts, self.runs)):
            yield (
                tuple(slice(run.start, run.stop) for run, _ in block),
                tuple(slice(start, start + len(run)) for run, start in block),
            )

    def take(self, whole: Any, stored: Any) -> None:
        """Fills `stored` from `whole`, which may be a lazy slice of a file."""
        for outer, inner in self.boxes():
            stored[inner] = whole[outer]

    def put(self, stored: torch.Tensor, whole: torch.Tensor) -> None:
        for outer, inner in self.boxes():
            whole[outer] = stored[inner]


def _with_starts(runs: Iterable[range]) -> list[tuple[range, int]]:
    starts = itertools.accumulate(map(len, runs), initial=0)
    return list(zip(runs, starts, strict=False))
