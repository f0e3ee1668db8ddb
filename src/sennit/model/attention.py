"""Lets a copy of a model run on the CPU, whichever attention kernel the model itself uses."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface


def use_portable_attention(skeleton: nn.Module, name: str = "eager", keep: tuple[str, ...] = ("eager", "sdpa")) -> None:
    for module in skeleton.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) not in (None, *keep):
            config._attn_implementation = name


def _shape_of_attention(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **__: Any) -> Any:
    """What a fused kernel returns, without its values. It reads all three inputs, since a trace follows them."""
    rows, heads, length, _width = query.shape
    return (query.sum() + key.sum() + value.sum()).expand(rows, length, heads, value.shape[-1]).contiguous(), None


SHAPE_ONLY = "sennit_shape_only"
AttentionInterface.register(SHAPE_ONLY, _shape_of_attention)
