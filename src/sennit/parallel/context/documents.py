"""Where a batch's documents lie, and which of their tokens a rank holds."""

import itertools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import Peers, gather_from

Batch = Mapping[str, Any]
FILLS = {"labels": -100, "shift_labels": -100, "routed_experts": -1}
"""What the tokens have that fill a row up to a multiple of `cp`. In other parts of a batch they have zeros."""


@dataclass(frozen=True)
class Documents:
    lengths: list[list[int]]
    """For each row. Together they cover it, so padding is part of a document, or one of its own."""
    length: int
    """Of the rows as they were given."""
    peers: Peers
    """The ranks that share out the rows."""

    @classmethod
    def of(cls, batch: Batch, peers: Peers) -> "Documents":
        rows, length = batch["input_ids"].shape
        starts = _starts(batch)
        if starts is None:
            starts = torch.zeros(rows, length - 1, dtype=torch.bool)
        elif (is_real := batch.get("real_tokens")) is not None:
            starts = starts | (is_real.cpu().bool().diff() != 0)
        edges = ([0, *(row.nonzero().flatten() + 1).tolist(), length, length + -length % peers.size] for row in starts)
        return cls([[b - a for a, b in itertools.pairwise(row) if b > a] for row in edges], length, peers)

    @property
    def held(self) -> range:
        """This rank's columns."""
        count = -(-self.length // self.peers.size)
        return range(self.peers.index * count, (self.peers.index + 1) * count)

    def share(self, batch: Batch) -> dict[str, Any]:
        """This rank's tokens. The model is shown no padding, so that it builds no mask of its own."""
        ids, mask = batch["input_ids"], batch.get("attention_mask")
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


def is_packed(batch: Batch) -> bool:
    return (starts := _starts(batch)) is not None and bool(starts.any())


def _starts(batch: Batch) -> Tensor | None:
    """[rows, length - 1]: whether the next token starts a document. transformers looks only if there is no mask."""
    ids, positions = batch.get("input_ids", batch.get("inputs_embeds")), batch.get("position_ids")
    if batch.get("attention_mask") is not None or not isinstance(positions, Tensor) or positions.ndim != 2:
        return None
    return (positions.cpu().diff() != 1).expand(len(ids), -1) if isinstance(ids, Tensor) else None


def _given(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if value is not None}


def obstacle(batch: Batch) -> str | None:
    """Why these inputs of a model cannot run document by document, if they cannot."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return "it has no input_ids"
    for key, value in _given(batch).items():
        shapes = [ids.shape, (1, ids.shape[1])] if key == "position_ids" else [ids.shape]
        has_shape = isinstance(value, Tensor) and value.shape[: 2 if key == "routed_experts" else None] in shapes
        if not has_shape and not isinstance(value, int | float):
            return f"its {key} is not one number for each token"
    if mask is None:
        return None
    is_padding = mask == 0
    if (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
        return "it has padding before a row's last token"
    if (labels := next_labels(batch)) is not None and (is_padding & (labels != -100)).any():
        return "its padding has labels other than -100"
    return None


def next_labels(batch: Batch) -> Tensor | None:
    """[rows, length]: the label that each token predicts."""
    labels = batch.get("labels")
    return batch.get("shift_labels", None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100))
