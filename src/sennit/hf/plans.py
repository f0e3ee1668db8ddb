"""Reads the tensor-parallel plans that transformers' configs carry."""

from torch import nn
from transformers import PreTrainedModel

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


def use_portable_attention(skeleton: nn.Module) -> None:
    """Lets a copy of a model run on the CPU, whichever attention kernel the model itself uses."""
    for module in skeleton.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            config._attn_implementation = "eager"
