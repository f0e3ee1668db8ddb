"""Causal attention within each of many documents that lie end to end. Its memory grows only with their length."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from sennit.core.replay import kept_attention

SCORES_AT_ONCE = 2**24
ALIGNMENT = 8
"""Fused kernels want a head's width to be a multiple of this."""
STEADY_LENGTH = 1024
"""Documents that all have one length, a multiple of this, give cuDNN so few shapes that its plans pay."""
VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
"""torch 2.11's takes only as many key heads as query heads."""
_user_allows_cudnn: ContextVar[bool | None] = ContextVar("user_allows_cudnn", default=None)


@contextmanager
def cudnn_attention(is_wanted: bool) -> Iterator[None]:
    """Within it SDPA takes cuDNN's kernels only if they are wanted, and the user has not turned them off.

    They are the fastest on Hopper and Blackwell, but plan anew for each shape, at about a second each.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    outermost = _user_allows_cudnn.get()
    is_allowed = before if outermost is None else outermost
    token = _user_allows_cudnn.set(is_allowed)
    torch.backends.cuda.enable_cudnn_sdp(is_wanted and is_allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
        _user_allows_cudnn.reset(token)


class Pattern(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many keys, its own among them."""
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], a score that takes a share of each softmax and adds no value
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], pattern: Pattern) -> Tensor:
    """Each is [tokens, heads, width], and so is the result. `lengths` add up to the tokens."""
    if pattern.window is not None and pattern.window >= max(lengths):
        pattern = pattern._replace(window=None)
    runs = [(length, len(list(alike))) for length, alike in itertools.groupby(lengths)]
    if (runs[1:] or pattern.window) and has_varlen_kernel(query, value, pattern):
        return attend_varlen(query, key, value, lengths, lengths, pattern)
    sizes = [length * count for length, count in runs]
    outputs = []
    for (length, _), *inputs in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        # Neighbours of one length run as a batch.
        queries, keys, values = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in inputs)
        output = attend_rows(queries, keys, values, pattern, is_whole_pass=len(runs) == 1)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def attend_rows(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, is_whole_pass: bool = True) -> Tensor:
    """For documents of one length. Each tensor is [documents, heads, length, width], and so is the result."""
    is_steady = is_whole_pass and query.shape[2] % STEADY_LENGTH == 0
    with cudnn_attention(is_steady) if query.is_cuda else nullcontext():
        return (reference if pattern.softcap else _fused)(query, key, value, pattern)


def reference(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """The plain formula, on [documents, heads, length, width]. Backward computes each block's scores again."""
    (documents, heads, length, _) = query.shape
    window = pattern.window or query.shape[2]
    key, value = (for_each_head(each, heads) for each in (key, value))

    def block(queries: Tensor, start: int) -> Tensor:
        first = max(0, start - window + 1)
        stop = start + queries.shape[2]
        scores = (queries @ key[:, :, first:stop].mT).float() * pattern.scale
        scores = (scores / pattern.softcap).tanh() * pattern.softcap if pattern.softcap else scores
        places = torch.arange(first, stop, device=query.device)
        ages = places[start - first :, None] - places
        scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
        if pattern.sinks is not None:
            scores = torch.cat([scores, pattern.sinks[:, None, None].expand_as(scores[..., :1])], dim=-1)
        shares = F.dropout(scores.softmax(dim=-1)[..., : stop - first].to(value.dtype), pattern.dropout)
        return shares @ value[:, :, first:stop]

    size = max(16, SCORES_AT_ONCE // (documents * heads * length))
    if length <= min(size, query.shape[3]):  # Its scores then take no more room than its queries.
        return block(query, 0)
    blocks = zip(query.split(size, 2), itertools.count(0, size))
    return torch.cat([checkpoint(block, *each, use_reentrant=False) for each in blocks], dim=2)


def _fused(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """Through PyTorch's fused attention, which knows neither sinks nor windows, and wants all widths the same."""
    (_, heads, length, width) = query.shape
    value_width = value.shape[-1]
    window = pattern.window or length
    sink = None
    # On a GPU only the flash kernel takes fewer key heads than query heads, and it takes no mask.
    if pattern.sinks is not None or not (query.is_cpu or (_has_flash_kernel(query, value) and length <= window)):
        key, value = (for_each_head(each, heads) for each in (key, value))
    common = max(width + ALIGNMENT * (pattern.sinks is not None), value_width)
    if pattern.sinks is not None:
        # A sink is one more key. Only it has anything in an extra dimension, in which every query has a 1.
        query = F.pad(query, (0, 1), value=1.0)
        sink = F.pad((pattern.sinks / pattern.scale).to(key.dtype)[:, None, None], (width, common - width - 1))
    query, key, value = (widened(each, common) for each in (query, key, value))

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows = query.shape[2]
        if sink is not None:
            key = torch.cat([sink.expand(len(key), -1, -1, -1), key], 2)
            value = F.pad(value, (0, 0, 1, 0))
            query = F.pad(query, (0, 0, 1, 0)) if mask is None else query
        settings = {"scale": pattern.scale, "enable_gqa": key.shape[1] < heads}
        with kept_attention(pattern.dropout):
            output = F.scaled_dot_product_attention(query, key, value, mask, pattern.dropout, mask is None, **settings)  # type: ignore[arg-type]
        return output if output.shape[2:] == (rows, value_width) else output[:, :, -rows:, :value_width]

    if length <= window:
        return run(query, key, value, None)
    # The first window is plain causal attention. Each later one sees itself and the one before, through one mask.
    query, key, value = (
        F.pad(each, (0, 0, 0, -length % window)).unflatten(2, (-1, window)).transpose(1, 2)
        for each in (query, key, value)
    )  # [documents, windows, heads, window, width]
    pairs = (torch.cat([each[:, :-1], each[:, 1:]], dim=3).flatten(0, 1) for each in (key, value))
    mask = _band(window, sink is not None, query.dtype, query.device)
    later = run(query[:, 1:].flatten(0, 1), next(pairs), next(pairs), mask).unflatten(0, (len(query), -1))
    first = run(query[:, 0], key[:, 0], value[:, 0], None)
    return torch.cat([first[:, None], later], dim=1).transpose(1, 2).flatten(2, 3)[:, :, :length]


@lru_cache(2)
def _band(window: int, has_sink: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, so that all layers save the same tensor for backward."""
    sees = torch.ones(window, 2 * window, dtype=torch.bool, device=device).triu(1).tril(window)
    return F.pad(torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf), (int(has_sink), 0))


def has_varlen_kernel(query: Tensor, value: Tensor, pattern: Pattern) -> bool:
    is_plain = pattern.sinks is None and not pattern.softcap and not pattern.dropout
    return is_plain and _has_flash_kernel(query, value)


def _has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.itemsize != 2:
        return False
    capability = torch.cuda.get_device_capability(query.device)
    return capability >= (8, 0) and max(query.shape[-1], value.shape[-1]) <= 256


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], key_lengths: Sequence[int], pattern: Pattern
) -> Tensor:
    """Flash attention for variable lengths. Where a document has more keys than queries, the queries are its last."""
    width = -(-max(query.shape[-1], value.shape[-1]) // ALIGNMENT) * ALIGNMENT
    heads = key.shape[1] if VARLEN_HAS_GQA else query.shape[1]
    query = widened(query, width)
    key, wide = (widened(for_each_head(each, heads), width) for each in (key, value))
    bounds = _bounds(lengths, query.device)
    # Only if both are one tensor may PyTorch take cuDNN's kernel, for which a document's first query has its first key.
    key_bounds = bounds if key_lengths is lengths else _bounds(key_lengths, query.device)
    settings: Any = {"scale": pattern.scale, "window_size": ((pattern.window or 0) - 1, 0)}
    if heads < query.shape[1]:
        settings["enable_gqa"] = True
    with kept_attention(pattern.dropout):
        output: Any = varlen.varlen_attn(
            query, key, wide, bounds, key_bounds, max(lengths), max(key_lengths), **settings
        )
    return output if width == value.shape[-1] else output[..., : value.shape[-1]]


def _bounds(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    return shared if shared.shape[1] == heads else shared.repeat_interleave(heads // shared.shape[1], 1)


def widened(heads: Tensor, width: int) -> Tensor:
    return heads if heads.shape[-1] == width else F.pad(heads, (0, width - heads.shape[-1]))
