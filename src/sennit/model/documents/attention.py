"""Attention by document, behind transformers' attention interface.

A model finds its attention by a name in its config. For a pass with packed rows that name is switched to ours, whose
kernel takes the documents' lengths, and so needs no mask of length by length.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from sennit.core.layout import even_share
from sennit.kernels.attention import Pattern, attend, attend_rows
from sennit.kernels.branch_attention import attend_branches
from sennit.model.documents.documents import running

BY_DOCUMENT = "sennit_by_document"


class LazyMask:
    """Stands for a mask that a model has asked for. It is built only if a mixer needs it, and for one document."""

    def __init__(self, **request: Any) -> None:
        self._request = request
        self.window = request.get("local_size")
        is_sliding = self.window in (None, getattr(request["config"], "sliding_window", None))
        self.is_plain = is_sliding and not request.get("use_vmap")
        """Whether it is causal, with at most a sliding window."""

    def build(self, rows: int, length: int) -> Any:
        """For the attention that the config names now."""
        make = AttentionMaskInterface().get(self._request["config"]._attn_implementation)
        sizes = {"batch_size": rows, "q_length": length, "kv_length": length, "attention_mask": None}
        return make and make(**self._request | sizes)


class AttentionSwitch:
    """Changes which attention a model's configs name, for a while."""

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(each): each for each in configs if isinstance(each, PreTrainedConfig)}.values())
        self._own: list[str] = []

    @contextmanager
    def to(self, name: str | None) -> Iterator[None]:
        """None is the model's own."""
        before = [config._attn_implementation for config in self._configs]
        outermost = not self._own
        if outermost:
            self._own = before
        self._set(self._own if name is None else [name] * len(before))
        try:
            yield
        finally:
            self._set(before)
            if outermost:
                self._own = []

    def _set(self, names: list[str]) -> None:
        for config, name in zip(self._configs, names, strict=True):
            # The property would also set the configs inside this one, such as a vision tower's.
            vars(config)["_attn_implementation_internal"] = name


@torch.compiler.disable
def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: LazyMask | None, **settings: Any
) -> tuple[Tensor, None]:
    """Takes [rows, heads, held tokens, width], and gives [rows, held tokens, heads, width]."""
    documents = running.get()
    heads = query.shape[1]
    peers = documents.peers
    sinks = settings.get("s_aux")
    mine = even_share(heads, peers.size, peers.index)
    pattern = Pattern(
        settings.get("scaling") or query.shape[-1] ** -0.5,
        settings.get("sliding_window") if attention_mask is None else attention_mask.window,
        settings.get("softcap"),
        None if sinks is None else sinks.flatten()[mine.start : mine.stop],
        settings.get("dropout") or 0.0,
    )
    are_whole_rows = documents.tree is None and all(row == [query.shape[2]] for row in documents.lengths)
    if peers.size == 1 and pattern.window is None and are_whole_rows:
        return attend_rows(query, key, value, pattern).transpose(1, 2).contiguous(), None
    query, key, value = documents.sharing.to_whole_rows(*(each.transpose(1, 2) for each in (query, key, value)))
    if mine and documents.tree:
        output = attend_branches(query[0], key[0], value[0], documents.tree.branches, pattern)
    elif mine:
        lengths = [length for row in documents.lengths for length in row]
        output = attend(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), lengths, pattern)
    else:
        # With no head, this rank must still join the exchanges in backward.
        output = value + query[..., :1] + key[..., :1]
    output = output.reshape(*query.shape[:3], value.shape[-1])
    return documents.sharing.to_own_tokens(output, heads), None


AttentionInterface.register(BY_DOCUMENT, _attention)
AttentionMaskInterface.register(BY_DOCUMENT, LazyMask)
