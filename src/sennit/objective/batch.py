"""Checks a batch, and cuts this rank's micro-batches from it."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sennit.core.groups import Groups
from sennit.core.layout import even_share
from sennit.core.torch_private import tree_leaves
from sennit.core.world import World
from sennit.errors import DataError
from sennit.objective.images import Images, joined
from sennit.options import Options

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class MicroBatch:
    inputs: Batch
    number: int
    """Its place in the whole batch."""
    is_filler: bool = False
    """A rank with no rows left still has to join the others' collectives. It runs a real row, at weight zero."""


@dataclass(frozen=True)
class Share:
    """This rank's part of a step, and the whole batch's totals."""

    micro_batches: list[MicroBatch]
    count: float
    """What the summed loss is divided by."""
    tokens: int
    """Unpadded tokens."""


def count_rows(batch: Batch) -> int:
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch is a dict of tensors, such as input_ids and labels, not a {type(batch).__name__}.")
    lengths = {key: len(value) for key, value in batch.items() if _has_rows(key, value)}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The parts of the batch differ in their number of rows: {lengths}. Give each the same.")
    return next(iter(lengths.values()), 0)


def _has_rows(key: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, list | tuple)
    return value.ndim > 0 and not (key == "position_ids" and value.ndim == 2 and len(value) == 1)


def take_rows(batch: Batch, start: int, stop: int) -> Batch:
    return {key: value[start:stop] if _has_rows(key, value) else value for key, value in batch.items()}


def padding_mask(batch: Batch) -> torch.Tensor | None:
    """[rows, length], true for real tokens. Packed rows can have no `attention_mask`, so they give `real_tokens`."""
    mask = batch.get("real_tokens", batch.get("attention_mask"))
    return mask != 0 if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


def count_tokens(batch: Batch) -> int:
    if (mask := padding_mask(batch)) is not None:
        return int(mask.sum())
    # Without padding all rows are equally long, so only proportions matter.
    shapes = [value.shape[:2] for value in batch.values() if isinstance(value, torch.Tensor) and value.ndim > 1]
    return shapes[0].numel() if shapes else count_rows(batch)


def _digest(batch: Batch) -> int:
    digest = 0
    for key in sorted(batch):
        for value in tree_leaves(batch[key]):
            if isinstance(value, torch.Tensor):
                digest = zlib.crc32(f"{key}{value.shape}".encode(), digest)
                flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
                digest = zlib.crc32(flat.view(torch.uint8).numpy().data if len(flat) else b"", digest)
            elif isinstance(value, str | int | float):
                digest = zlib.crc32(repr((key, value)).encode(), digest)
    return digest


def default_micro_batch(rows: int, ranks: int, stages: int, together: int = 1) -> int:
    # Twice as many micro-batches as stages keep a pipeline busy for two thirds of a step, or more.
    wanted = 2 * stages if stages > 1 else 1
    return max(1, -(-rows // (ranks * wanted * together))) * together


class Cutter:
    def __init__(
        self, world: World, groups: Groups, options: Options, check: Callable[[Batch], None], images: Images
    ) -> None:
        self._world, self.micro_batch, self._check, self._images = world, options.micro_batch, check, images
        self._data, self._stages, self.together = groups.along("dp"), groups.layout.pp, options.rows_together
        self.is_whole = False
        """Whether, without a `micro_batch`, all rows share one pass."""
        self._apart_from = options.apart_from

    def count_rows(self, batch: Batch) -> int:
        return count_rows(self._images.by_row(batch))

    def agree(self, batch: Batch, local: bool) -> Batch | None:
        """Raises on every rank unless the batches are usable and fit together. Returns the first run of rows."""
        try:
            rows = count_rows(by_row := self._images.by_row(batch))
            if rows % self.together:
                raise DataError(
                    f"The batch has {rows} rows. With rows_together={self.together}, give a multiple of that."
                )
            if rows:
                self._check(batch)
            digest, failure = _digest(batch), None
        except DataError as error:
            rows, digest, failure = 0, -1, error
        mine = torch.tensor([digest, local, self._data.index if local else 0])
        digests, modes, owners = self._world.control.all_gather(mine).T.tolist()
        if -1 in digests:
            raise next(error for error in self._world.gather_objects(failure) if error is not None)
        if len(set(modes)) > 1:
            raise DataError("Some ranks passed local=True and others did not. Pass the same on every rank.")
        for rank, owner in enumerate(owners):
            if digests[rank] != digests[first := owners.index(owner)]:
                advice = "Pass the whole batch on every rank, or each rank's own rows with local=True."
                if local:
                    advice = "They work on the same rows, so give the sampler engine.data_rank and engine.data_ranks."
                raise DataError(f"Ranks {first} and {rank} passed different batches. {advice}")
        row = joined(take_rows(by_row, 0, self.together)) if rows else None
        if local:
            row = _first_of_alike(self._world.gather_objects(_on_host(row)))
        return row

    def rows_in_pass(self, rows: int, ranks: int) -> int:
        default = max(1, rows) if self.is_whole else default_micro_batch(rows, ranks, self._stages, self.together)
        return self.micro_batch or default

    def cut(self, batch: Batch, local: bool, row: Batch | None, count: float) -> Share:
        """`row` is from `agree`, and `count` is this `batch`'s."""
        if row is None:
            return Share([], 0, 0)
        batch = self._images.by_row(batch)
        rows, ranks = count_rows(batch), 1 if local else self._data.size
        size = self.rows_in_pass(rows, ranks)
        if self._apart_from and not self.is_whole and _count_columns(batch) > self._apart_from:
            size = self.together
        pieces, tokens = -(-rows // size), count_tokens(batch) if rows else 0
        if local:
            totals = torch.tensor([self._data.index, pieces, count, tokens], dtype=torch.float64)
            by_data_rank = {index: rest for index, *rest in self._world.control.all_gather(totals).tolist()}
            all_pieces, counts, all_tokens = zip(*(by_data_rank[index] for index in sorted(by_data_rank)), strict=True)
            mine, offset, rounds = range(pieces), int(sum(all_pieces[: self._data.index])), int(max(all_pieces))
            count, tokens = sum(counts), int(sum(all_tokens))
        else:
            mine, offset, rounds = even_share(pieces, ranks, self._data.index), 0, -(-pieces // ranks)
        real = [MicroBatch(joined(take_rows(batch, at * size, (at + 1) * size)), offset + at) for at in mine]
        fillers = [MicroBatch(row, -1, is_filler=True) for _ in range(rounds - len(real))]
        return Share(real + fillers, count, tokens)


def _count_columns(batch: Batch) -> int:
    ids = batch.get("input_ids")
    return ids.shape[-1] if isinstance(ids, torch.Tensor) else 0


def _first_of_alike(rows: list[Batch | None]) -> Batch | None:
    present = [(rank, row) for rank, row in enumerate(rows) if row is not None]
    if not present:
        return None
    first_rank, first = present[0]
    for rank, row in present:
        # Otherwise one rank fails in the model, and the others wait for it.
        if ("labels" in row) != ("labels" in first):
            raise DataError(
                f"Rank {first_rank}'s batch has {list(first)}, but rank {rank}'s has {list(row)}. "
                "Give every rank labels, with -100 where there is nothing to learn."
            )
    return first


def _on_host(row: Batch | None) -> Batch | None:
    # A slice would be pickled with the whole storage under it.
    return row and {
        key: value.cpu().clone() if isinstance(value, torch.Tensor) else value for key, value in row.items()
    }
