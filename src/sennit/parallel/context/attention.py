"""Attention by document, behind transformers' attention interface.

Around it the ranks trade tokens for heads, by all-to-all: each gets whole rows of a few heads, as in DeepSpeed-Ulysses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from sennit.core.collectives import Peers, all_to_all
from sennit.core.layout import even_share
from sennit.kernels.attention import Pattern, attend, attend_rows
from sennit.parallel.context.documents import running

BY_DOCUMENT = "sennit_by_document"


class LazyMask:
    """Stands for a mask that a model has asked for. It is built only if a mixer needs it, and for one document."""

    def __init__(self, **request: Any) -> None:
        self._request, self.window = request, request.get("local_size")
        is_sliding = self.window in (None, getattr(request["config"], "sliding_window", None))
        self.is_plain = is_sliding and not request.get("use_vmap")
        """Whether it is causal, with at most a sliding window."""

    def build(self, rows: int, length: int) -> Any:
        """For the attention that the config names now."""
        make = AttentionMaskInterface().get(self._request["config"]._attn_implementation)
        sizes = {"batch_size": rows, "q_length": length, "kv_length": length, "attention_mask": None}
        return make and make(**self._request | sizes)


class Switch:
    """Changes which attention a model's configs name, for a while."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(each): each for each in configs if isinstance(each, PreTrainedConfig)}.values())
        self._own: list[str] = []

    @contextmanager
    def to(self, name: str | None) -> Iterator[None]:
        """None is the model's own."""
        before = [config._attn_implementation for config in self._configs]
        self._own, outermost = self._own or before, not self._own
        self._set(self._own if name is None else [name] * len(before))
        try:
            yield
        finally:
            self._set(before)
            self._own = [] if outermost else self._own

    def _set(self, names: list[str]) -> None:
        for config, name in zip(self._configs, names, strict=True):
            # The property would also set the configs inside this one, such as a vision tower's.
            vars(config)["_attn_implementation_internal"] = name


@torch.compiler.disable
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: LazyMask | None, **settings: Any
) -> tuple[Tensor, None]:
    """Takes [rows, heads, held tokens, width], and gives [rows, held tokens, heads, width]."""
    documents, heads = running.get(), query.shape[1]
    peers, sinks = documents.peers, settings.get("s_aux")
    mine = even_share(heads, peers.size, peers.index)
    pattern = Pattern(
        settings.get("scaling") or query.shape[-1] ** -0.5,
        settings.get("sliding_window") if attention_mask is None else attention_mask.window,
        settings.get("softcap"),
        None if sinks is None else sinks.flatten()[mine.start : mine.stop],
        settings.get("dropout") or 0.0,
    )
    if peers.size == 1 and pattern.window is None and all(row == [query.shape[2]] for row in documents.lengths):
        return attend_rows(query, key, value, pattern).transpose(1, 2).contiguous(), None
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    query, key, value = _whole_rows(peers, *inputs) if peers.size > 1 else inputs
    if mine:
        lengths = [length for row in documents.lengths for length in row]
        output = attend(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), lengths, pattern)
    else:
        # With no head, this rank must still join the exchanges in backward.
        output = value + query[..., :1] + key[..., :1]
    output = output.reshape(*query.shape[:3], value.shape[-1])
    return _all_heads(peers, output, heads) if peers.size > 1 else output.contiguous(), None


def _whole_rows(peers: Peers, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """From [rows, held tokens, all heads, width] to [rows, all tokens, held heads, width], in one all-to-all."""
    heads, group = query.shape[2], query.shape[2] // key.shape[2]
    shares = [even_share(heads, peers.size, index) for index in range(peers.size)]

    def parts_for(share: range) -> list[Tensor]:
        shared = slice(share.start // group, -(-share.stop // group)) if share else slice(0)
        return [query[:, :, share.start : share.stop], key[:, :, shared], value[:, :, shared]]

    leaving, mine = list(map(parts_for, shares)), shares[peers.index]
    sizes = [[part.numel() for part in parts] for parts in leaving]
    message = torch.cat([part.flatten() for parts in leaving for part in parts])
    arrived = all_to_all(peers, message, list(map(sum, sizes)), [sum(sizes[peers.index])] * peers.size)
    columns = arrived.view(peers.size, sum(sizes[peers.index])).split(sizes[peers.index], dim=1)
    query, key, value = (
        each.reshape(peers.size, *like.shape).transpose(0, 1).flatten(1, 2)
        for each, like in zip(columns, leaving[peers.index], strict=True)
    )
    if key.shape[2] > 1 and (mine.start % group or mine.stop % group):
        # The share cuts through a group, so its query heads do not divide evenly among its key heads.
        owners = torch.arange(mine.start, mine.stop, device=key.device) // group - mine.start // group
        key, value = key.index_select(2, owners), value.index_select(2, owners)
    return [query, key, value]


def _all_heads(peers: Peers, output: Tensor, heads: int) -> Tensor:
    """The way back."""
    _, tokens, held, _ = output.shape
    counts, tokens = [len(even_share(heads, peers.size, index)) for index in range(peers.size)], tokens // peers.size
    message = output.unflatten(1, (peers.size, tokens)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return all_to_all(peers, message, [held] * peers.size, counts).permute(1, 2, 0, 3).contiguous()


AttentionInterface.register(BY_DOCUMENT, _attention)
AttentionMaskInterface.register(BY_DOCUMENT, LazyMask)
