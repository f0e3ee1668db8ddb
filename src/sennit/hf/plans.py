"""Reads the tensor-parallel plans that transformers' configs carry."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

# Where a plan gathers, for a norm over all heads or a fused layer, Sennit has a cheaper way and stays split.
STYLES = {
    "colwise": "colwise",
    "colwise_gather_output": "colwise",
    "packed_colwise": "colwise",
    "rowwise": "rowwise",
    "rowwise_split_input": "rowwise",
}


def configured_plan(model: nn.Module) -> dict[str, str]:
    """The linear layers in the plans of all stock models within `model`, by pattern, as "colwise" or "rowwise"."""
    plan = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and module.base_model is module:
            for pattern, style in (module.config.base_model_tp_plan or {}).items():
                if style in STYLES:
                    plan[f"{path}.{pattern}".lstrip(".")] = STYLES[style]
    return plan


def use_portable_attention(skeleton: nn.Module, name: str = "eager") -> None:
    """Lets a copy of a model run on the CPU, whichever attention kernel the model itself uses."""
    for module in skeleton.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            config._attn_implementation = name


def _shape_of_attention(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **__: Any) -> Any:
    """What a fused kernel returns, without its values. It reads all three inputs, since a trace follows them."""
    rows, heads, length, _width = query.shape
    return (query.sum() + key.sum() + value.sum()).expand(rows, length, heads, value.shape[-1]).contiguous(), None


SHAPE_ONLY = "sennit_shape_only"
AttentionInterface.register(SHAPE_ONLY, _shape_of_attention)
