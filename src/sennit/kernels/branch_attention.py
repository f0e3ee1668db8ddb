"""Causal attention for documents that start alike, and whose common tokens are stored only once.

The tokens lie in one row, as the branches of a tree. A branch is what a document adds to those before it. Its queries
see the keys of the whole document, which are gathered from wherever they lie. That is ordinary causal attention with
fewer queries than keys, which flash attention has a kernel for.
"""

import itertools
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.attention import Pattern, attend, attend_rows, attend_varlen, has_varlen_kernel, widened

QUERIES_AT_ONCE = 256
"""On a CPU. Its kernel needs a mask, which then has only so many rows."""


@dataclass(frozen=True, eq=False)
class Branches:
    paths: list[Tensor]
    """For each branch, the places of all its document's tokens."""
    own: list[int]
    """How many at the end of each path are the branch's own. Those lie end to end, and cover the row."""
    _indices: dict[Any, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def lengths(self, window: int | None = None) -> list[int]:
        """Of the paths, without the tokens that are too old for any of the branch's queries."""
        pairs = zip(self.paths, self.own, strict=True)
        return [len(path) if window is None else min(len(path), own + window - 1) for path, own in pairs]

    def to_documents(self, tree: Tensor, dim: int = 0, window: int | None = None) -> Tensor:
        """Whole documents, end to end along `dim`."""
        return repeat_rows(tree, dim, self._indices_for(window, tree.device)[0])

    def from_documents(self, documents: Tensor, dim: int = 0, window: int | None = None) -> Tensor:
        return documents.index_select(dim, self._indices_for(window, documents.device)[1])

    def _indices_for(self, window: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
        if (window, device) not in self._indices:
            lengths = self.lengths(window)
            paths = torch.cat([path[-length:] for path, length in zip(self.paths, lengths, strict=True)])
            ends = zip(itertools.accumulate(lengths), self.own, strict=True)
            own = torch.cat([torch.arange(end - count, end) for end, count in ends])
            self._indices[window, device] = paths.to(device, non_blocking=True), own.to(device, non_blocking=True)
        return self._indices[window, device]


def attend_branches(query: Tensor, key: Tensor, value: Tensor, branches: Branches, pattern: Pattern) -> Tensor:
    """Each is [tokens, heads, width], and so is the result."""
    window = pattern.window
    lengths = branches.lengths(window)
    key, value = (branches.to_documents(each, 0, window) for each in (key, value))
    if has_varlen_kernel(query, value, pattern):
        return attend_varlen(query, key, value, branches.own, lengths, pattern)
    if query.is_cpu and pattern.sinks is None and not pattern.softcap:
        by_branch = zip(query.split(branches.own), key.split(lengths), value.split(lengths), strict=True)
        return torch.cat([_attend_on_cpu(*each, pattern) for each in by_branch])
    # No fused kernel takes fewer queries than keys here, so the common tokens' queries run once for each document.
    output = attend(branches.to_documents(query, 0, window), key, value, lengths, pattern)
    return branches.from_documents(output, 0, window)


def _attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))  # [1, heads, tokens, width]
    length = key.shape[2]
    if query.shape[2] == length:
        return attend_rows(query, key, value, pattern)[0].transpose(0, 1)
    value_width = value.shape[-1]
    width = max(query.shape[-1], value_width)
    query, key, value = (widened(each, width) for each in (query, key, value))
    mask = _mask(1 << (length - 1).bit_length(), pattern.window, query.dtype)
    stop = length - query.shape[2]
    outputs = []
    for queries in query.split(QUERIES_AT_ONCE, 2):
        start = max(0, stop - pattern.window + 1) if pattern.window else 0
        stop += queries.shape[2]
        seen = key[:, :, start:stop], value[:, :, start:stop], mask[-queries.shape[2] :, start - stop :]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, scale=pattern.scale, enable_gqa=True))
    return torch.cat(outputs, 2)[0, :, :, :value_width].transpose(0, 1)


@lru_cache(4)
def _mask(keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """The last query belongs to the last key. Kept, so that all layers save the same tensor for backward."""
    places = torch.arange(keys, device="cpu")
    ages = places[-QUERIES_AT_ONCE:, None] - places
    return torch.zeros_like(ages, dtype=dtype).masked_fill_((ages < 0) | (ages >= (window or keys)), -torch.inf)


def repeat_rows(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, whose backward adds up in fp32, and in the same order each time."""
    return _RepeatRows.apply(values.movedim(dim, 0), index).movedim(0, dim)


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = values.shape
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sums = gradient.new_zeros(ctx.shape, dtype=torch.promote_types(gradient.dtype, torch.float32))
        # Each device adds with atomics in the other of the two calls.
        if gradient.is_cpu:
            sums.index_add_(0, ctx.index, gradient.to(sums.dtype))
        else:
            sums.index_put_((ctx.index,), gradient.to(sums.dtype), accumulate=True)
        return sums.to(gradient.dtype), None
