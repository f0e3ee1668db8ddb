"""Cuts a batch into micro-batches, and gives each data rank its own.

Every rank must run the same number of passes, since each pass has collectives. So a rank that has too few micro-batches
runs fillers: real rows whose loss is multiplied by zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch, count_rows, count_tokens, take_rows
from sennit.batching.images import with_images_joined
from sennit.core.groups import Groups
from sennit.core.layout import even_share
from sennit.core.world import World
from sennit.model.documents.tree import PrefixTree
from sennit.options import Options

Work = Callable[[Batch], tuple[int, int]]
"""Gives the tokens that a pass on some rows computes, and those that it saves by sharing prefixes."""
FILLER = -1
"""The number of a micro-batch that has no place in the batch."""


@dataclass(frozen=True)
class MicroBatch:
    inputs: Batch
    number: int
    """Its place in the whole batch."""
    is_filler: bool = False
    loss_share: float | None = None
    """What its summed loss is multiplied by. By default that is one over the whole batch's count."""
    term_share: float | None = None
    """What its balance terms are multiplied by. By default that is its share of the whole batch's tokens."""
    tree: PrefixTree | None = None
    """If its documents share their prefixes."""


@dataclass(frozen=True)
class RankBatch:
    """This rank's part of a batch, and the whole batch's totals."""

    micro_batches: list[MicroBatch]
    count: float
    """What the summed loss is divided by."""
    tokens: int
    """Unpadded tokens."""

    def loss_share(self, micro_batch: MicroBatch) -> float:
        return 1 / (self.count or 1) if micro_batch.loss_share is None else micro_batch.loss_share

    def term_share(self, micro_batch: MicroBatch) -> float:
        if micro_batch.term_share is None:
            return count_tokens(micro_batch.inputs) / (self.tokens or 1)
        return micro_batch.term_share


NO_ROWS = RankBatch([], 0, 0)


def default_micro_batch(rows: int, ranks: int, stages: int, together: int = 1) -> int:
    # Twice as many micro-batches as stages keep a pipeline busy for two thirds of a step, or more.
    passes = 2 * stages if stages > 1 else 1
    return max(1, -(-rows // (ranks * passes * together))) * together


def deal(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's micro-batches. Ranks wait for each other in every pass, so those of like size run side by side."""
    by_size = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for start in range(0, len(by_size), ranks):
        lightest_first = sorted(hands, key=lambda hand: sum(sizes[number] for number in hand))
        for hand, number in zip(lightest_first, by_size[start : start + ranks], strict=False):
            hand.append(number)
    return hands


class Batcher:
    def __init__(self, world: World, groups: Groups, options: Options) -> None:
        self._world = world
        self._data = groups.along("dp")
        self._stages = options.pp
        self._apart_from = options.apart_from
        self.together = options.rows_together
        self.micro_batch = options.micro_batch
        """The rows in one pass. None if they follow from the batch and the layout."""
        self.keeps_batch_whole = False
        """Whether, without a `micro_batch`, all rows share one pass."""

    def fix_micro_batch(self) -> None:
        """For an objective that depends on which rows share a pass. That must then not follow the layout."""
        self.micro_batch = self.micro_batch or self.together

    def cut(self, checked: CheckedBatch, count: float, work_of: Work | None = None) -> RankBatch:
        """`count` is that of `checked.batch`. For a local batch, this is a collective."""
        if checked.first_rows is None:
            return NO_ROWS
        batch = checked.by_row
        rows = count_rows(batch)
        size = self._rows_in_pass(batch, 1 if checked.local else self._data.size)
        pieces = -(-rows // size)
        tokens = count_tokens(batch) if rows else 0
        if checked.local:
            all_pieces, counts, all_tokens = self._of_each_data_rank(pieces, count, tokens)
            mine: Sequence[int] = range(pieces)
            first_number = int(sum(all_pieces[: self._data.index]))
            passes = int(max(all_pieces))
            count = sum(counts)
            tokens = int(sum(all_tokens))
        else:
            mine = even_share(pieces, self._data.size, self._data.index)
            if work_of and pieces > self._data.size > 1:
                work = [work_of(take_rows(batch, start, start + size)) for start in range(0, rows, size)]
                if any(saved for _, saved in work):
                    mine = deal([computed for computed, _ in work], self._data.size)[self._data.index]
            first_number = 0
            passes = -(-pieces // self._data.size)
        micro_batches = []
        for piece in mine:
            inputs = with_images_joined(take_rows(batch, piece * size, (piece + 1) * size))
            micro_batches.append(MicroBatch(inputs, first_number + piece))
        while len(micro_batches) < passes:
            micro_batches.append(MicroBatch(checked.first_rows, FILLER, is_filler=True))
        return RankBatch(micro_batches, count, tokens)

    def take(self, checked: CheckedBatch, micro_batches: Sequence[MicroBatch], count: float) -> RankBatch:
        """A collective, for micro-batches that the caller has cut and shared out. `count` is of this rank's."""
        if checked.first_rows is None:
            return NO_ROWS
        tokens = sum(count_tokens(micro_batch.inputs) for micro_batch in micro_batches)
        passes, counts, all_tokens = self._of_each_data_rank(len(micro_batches), count, tokens)
        fillers = [MicroBatch(checked.first_rows, FILLER, is_filler=True) for _ in range(int(max(passes)))]
        return RankBatch([*micro_batches, *fillers[len(micro_batches) :]], sum(counts), int(sum(all_tokens)))

    def _rows_in_pass(self, batch: Batch, ranks: int) -> int:
        rows = count_rows(batch)
        if self.keeps_batch_whole:
            return self.micro_batch or max(1, rows)
        ids = batch.get("input_ids")
        if self._apart_from and isinstance(ids, Tensor) and ids.shape[-1] > self._apart_from:
            return self.together
        return self.micro_batch or default_micro_batch(rows, ranks, self._stages, self.together)

    def _of_each_data_rank(self, *numbers: float) -> list[tuple[float, ...]]:
        """For each of these numbers, its value on each data rank."""
        mine = torch.tensor([self._data.index, *numbers], dtype=torch.float64)
        by_index = {index: rest for index, *rest in self._world.control.all_gather(mine).tolist()}
        return list(zip(*(by_index[index] for index in sorted(by_index)), strict=True))
