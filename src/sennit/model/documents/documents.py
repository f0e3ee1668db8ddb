"""Where a batch's documents lie, and which of their tokens a rank holds."""

import itertools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import Peers, gather_from
from sennit.core.world import Group
from sennit.model.documents.tree import PrefixTree

Batch = Mapping[str, Any]
FILLS = {"labels": -100, "shift_labels": -100, "routed_experts": -1}
"""What the tokens have that fill a row up to a multiple of `cp`. In other parts of a batch they have zeros."""


class RowSharing(Protocol):
    """How attention gets whole rows when ranks share out their tokens. `parallel/context/` has the one for `cp`."""

    @property
    def peers(self) -> Peers: ...

    def to_whole_rows(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From [rows, held tokens, all heads, width] to [rows, all tokens, held heads, width]."""

    def to_own_tokens(self, output: Tensor, heads: int) -> Tensor:
        """The way back."""


class _WholeRows:
    peers = Group()

    def to_whole_rows(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key, value]

    def to_own_tokens(self, output: Tensor, heads: int) -> Tensor:
        return output.contiguous()


WHOLE_ROWS: RowSharing = _WholeRows()
"""For a rank that has all tokens of its rows."""


@dataclass(frozen=True)
class Documents:
    lengths: list[list[int]]
    """For each row. Together they cover it, so padding is part of a document, or one of its own."""
    length: int
    """Of the rows as they were given."""
    sharing: RowSharing = WHOLE_ROWS
    tree: PrefixTree | None = None
    """If the one row is a tree. `lengths` are then those of its branches."""

    @classmethod
    def of_tree(cls, tree: PrefixTree, sharing: RowSharing) -> "Documents":
        """The tree's length must be a multiple of the number of ranks that share it out."""
        return cls([tree.branches.own], tree.length, sharing, tree)

    @classmethod
    def of(cls, batch: Batch, sharing: RowSharing) -> "Documents":
        rows, length = batch["input_ids"].shape
        starts = document_starts(batch)
        if starts is None:
            starts = torch.zeros(rows, length - 1, dtype=torch.bool)
        elif (is_real := batch.get("real_tokens")) is not None:
            starts = starts | (is_real.cpu().bool().diff() != 0)
        filled_length = length + -length % sharing.peers.size
        lengths = []
        for row in starts:
            edges = [0, *(row.nonzero().flatten() + 1).tolist(), length, filled_length]
            lengths.append([stop - start for start, stop in itertools.pairwise(edges) if stop > start])
        return cls(lengths, length, sharing)

    @property
    def peers(self) -> Peers:
        """The ranks that share out the rows."""
        return self.sharing.peers

    @property
    def held(self) -> range:
        """This rank's columns."""
        count = -(-self.length // self.peers.size)
        return range(self.peers.index * count, (self.peers.index + 1) * count)

    def share(self, batch: Batch) -> dict[str, Any]:
        """This rank's tokens. The model is shown no padding, so that it builds no mask of its own."""
        ids = batch["input_ids"]
        mask = batch.get("attention_mask")
        whole = {"position_ids": torch.arange(self.length, device=ids.device)} | _given(batch)
        whole["position_ids"] = whole["position_ids"].expand_as(ids).contiguous()
        whole.setdefault("real_tokens", torch.ones_like(ids) if mask is None else mask)
        whole.pop("seq_idx", None)
        if self.peers.size > 1:
            whole = {key: self.own_columns(each, FILLS.get(key, 0)) for key, each in whole.items()}
        return whole | {"attention_mask": torch.ones_like(whole["input_ids"])}

    def own_columns(self, rows: Any, fill: float) -> Any:
        if not isinstance(rows, Tensor) or rows.ndim < 2:
            return rows
        own = rows[:, self.held.start : self.held.stop]
        return F.pad(own, (*(0, 0) * (own.ndim - 2), 0, len(self.held) - own.shape[1]), value=fill).contiguous()

    def gather(self, share: Tensor) -> Tensor:
        """Whole rows of a result, [rows, length, ...], for a use that all ranks repeat."""
        lengths = [len(self.held)] * self.peers.size
        return gather_from(self.peers, share, 1, lengths)[:, : self.length] if self.peers.size > 1 else share

    def pieces(self) -> Iterator[list[tuple[slice, range]]]:
        """For each row, the rows and columns of each document. Rows that are cut alike come together."""
        first = 0
        for lengths, alike in itertools.groupby(self.lengths):
            rows = slice(first, first := first + len(list(alike)))
            yield [(rows, range(*ends)) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


running: ContextVar[Documents] = ContextVar("documents")


def document_starts(batch: Batch) -> Tensor | None:
    """[rows, length - 1]: whether the next token starts a document. transformers looks only if there is no mask."""
    ids = batch.get("input_ids", batch.get("inputs_embeds"))
    positions = batch.get("position_ids")
    if batch.get("attention_mask") is not None or not isinstance(positions, Tensor) or positions.ndim != 2:
        return None
    return (positions.cpu().diff() != 1).expand(len(ids), -1) if isinstance(ids, Tensor) else None


def _given(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if value is not None}
