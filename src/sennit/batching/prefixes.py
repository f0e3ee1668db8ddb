"""Finds what the documents of a micro-batch have in common from their start.

Sorted, a document has the most in common with the one just before it. So one comparison for each gives the whole tree.
Two tokens are the same if their id, their position, their given experts and what they predict all are. So each token
of the tree has one target, and the last token of a prompt is computed once for each different answer.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.batching.batch import IGNORED, Batch, padding_mask
from sennit.batching.packed import next_labels, obstacle
from sennit.kernels.branch_attention import Branches
from sennit.model.documents.documents import WHOLE_ROWS, Documents
from sennit.model.documents.tree import PrefixTree

KNOWN_INPUTS = {
    *("input_ids", "attention_mask", "real_tokens", "position_ids", "seq_idx"),
    *("labels", "shift_labels", "routed_experts"),
}
LEAST_SHARE = 1 / 8
LEAST_TOKENS = 32
"""Where sharing would save less than either, it does not pay for gathering the keys."""


class _Document(NamedTuple):
    start: int
    """Its place in the flattened rows."""
    tokens: np.ndarray  # [length, all that makes two tokens the same]


class Prefixes:
    """`batch` has the inputs of a model."""

    def __init__(self, batch: Batch) -> None:
        self._documents: list[_Document] = []
        self._common: list[int] = []
        given = {key: value for key, value in batch.items() if value is not None}
        labels = next_labels(given) if given.keys() <= KNOWN_INPUTS and not obstacle(given) else None
        if labels is None:
            return
        ids = given["input_ids"].cpu()
        mask = padding_mask(given)
        self._labels = labels.cpu()
        self._is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.cpu()
        self._positions = given.get("position_ids", torch.arange(ids.shape[1])).cpu().expand_as(ids)
        # A token that has no label here may have one in another document. That is nearly always its next token.
        targets = torch.where(self._labels != IGNORED, self._labels, F.pad(ids[:, 1:], (0, 1), value=-1))
        columns = [torch.stack([each.int() for each in (ids, self._positions, self._is_real, targets)], dim=2)]
        if "routed_experts" in given:
            columns.append(given["routed_experts"].cpu().flatten(2).int())
        self._sort(torch.cat(columns, dim=2).flatten(0, 1).numpy(), Documents.of(given, WHOLE_ROWS))

    def _sort(self, tokens: np.ndarray, documents: Documents) -> None:
        is_needed = (self._is_real | (self._labels != IGNORED)).flatten().numpy()
        start = 0
        for length in (length for row in documents.lengths for length in row):
            needed = np.flatnonzero(is_needed[start : start + length])
            if len(needed):
                self._documents.append(_Document(start, tokens[start : start + needed[-1] + 1]))
            start += length
        self._documents.sort(key=lambda document: document.tokens.tobytes())
        earlier = tokens[:0]
        for document in self._documents:
            self._common.append(common_length(earlier, document.tokens))
            earlier = document.tokens

    @property
    def tokens(self) -> int:
        return sum(len(document.tokens) for document in self._documents)

    @property
    def saved(self) -> int:
        """It is 0 unless sharing pays."""
        saved = sum(self._common)
        return saved if saved >= max(LEAST_TOKENS, LEAST_SHARE * self.tokens) else 0

    def tree(self, multiple_of: int = 1) -> PrefixTree:
        places = torch.full((self._labels.numel(),), -1)
        origins: list[Tensor] = []
        paths = []
        path = torch.arange(0)
        length = 0
        for (start, tokens), common in zip(self._documents, self._common, strict=True):
            own = len(tokens) - common
            path = torch.cat([path[:common], torch.arange(length, length + own)])
            places[start : start + len(tokens)] = path
            length += own
            if own:
                paths.append(path)
                origins.append(torch.arange(start + common, start + len(tokens)))
        if padding := -length % multiple_of:
            paths.append(torch.arange(length, length + padding))
            origins.append(origins[0][:1].expand(padding))
        origin = torch.cat(origins)
        places = places.view_as(self._labels)
        has_label = self._labels != IGNORED
        labels = torch.full_like(origin, IGNORED).index_put_((places[has_label],), self._labels[has_label].long())
        by_token = {
            "position_ids": self._positions.flatten()[origin],
            "shift_labels": labels,
            "real_tokens": places[self._is_real].bincount(minlength=len(origin)),
            "labelled_tokens": places[has_label].bincount(minlength=len(origin)),
        }
        branches = Branches(paths, list(map(len, origins)))
        as_row = {key: values[None] for key, values in by_token.items()}
        return PrefixTree(branches, origin, places, has_label, as_row, sum(self._common))


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """How many entries along the first dimension are equal, from the start."""
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).any(axis=tuple(range(1, one.ndim)))
    return int(differs.argmax()) if differs.any() else length
