"""Which attention kernel a model runs: one that a copy can run on the CPU, and none that plans for each shape."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from sennit.kernels.attention import cudnn_attention
from sennit.model.patches import Forward, Patch, wrap_forward


def avoid_cudnn_attention(block: nn.Module) -> None:
    """Rows are cut to their longest, so the model's own attention meets a new shape in nearly every pass."""

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with cudnn_attention(False):
            return forward(*args, **kwargs)

    wrap_forward(block, Patch.ATTENTION_BACKEND, partial(partial, run))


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
