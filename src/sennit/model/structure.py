"""Finds a model's blocks and experts, and refuses models that no layout could train correctly."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sennit.core.torch_private import BatchNorm
from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.moe.experts import ExpertList


def find_block_lists(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost lists of layers. A block is the unit of activation checkpointing and of ZeRO's all-gather."""
    found: list[list[nn.Module]] = []

    def visit(module: nn.Module, name: str) -> None:
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) == len(module)
        # Only some of a list of experts run, and other ones on each rank.
        if name.lower().endswith(("expert", "experts")):
            return
        if is_list and children and not any(isinstance(child, nn.ModuleList | nn.ModuleDict) for child in children):
            found.append(children)
            return
        for child_name, child in module.named_children():
            visit(child, child_name)

    visit(model, "")
    return [blocks for blocks in found if any(map(is_stock_block, blocks))] or found


def find_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for blocks in find_block_lists(model) for block in blocks]


def check_model(model: nn.Module, weights: list[Weight], ranks: int, trains: bool = True) -> None:
    if trains and not any(weight.trainable for weight in weights):
        raise ModelError("The model has no trainable parameter. Set requires_grad on those that should learn.")
    for weight in weights:
        if weight.is_parameter and (not weight.dtype.is_floating_point or weight.dtype.itemsize < 2):
            raise ModelError(f"{weight.name} is {weight.dtype}, which cannot be trained. Use a bf16 or fp32 model.")
    for path, module in model.named_modules():
        if trains and module.training and ranks > 1:
            refuse_layer_drop(vars(module), path or type(module).__name__)
        if isinstance(module, BatchNorm) and module.training and ranks > 1:
            raise ModelError(
                f"{path} is a {type(module).__name__}, whose result depends on which rows share a rank. "
                "Use LayerNorm or GroupNorm, or put it in evaluation mode."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm is not None or module.scale_grad_by_freq
        ):
            raise ModelError(
                f"{path} uses sparse, max_norm or scale_grad_by_freq, which follow a rank's rows. Unset it."
            )


def refuse_layer_drop(settings: Mapping[str, Any], owner: str) -> None:
    """For several ranks. `settings` are a module's or a config's."""
    for name, value in settings.items():
        if name.replace("_", "").endswith("layerdrop") and isinstance(value, float) and value > 0:
            raise ModelError(
                f"{owner} has {name}={value}, so each rank would skip other blocks, whose weights and gradients the "
                f"ranks exchange. Set it to 0, as with --override {name}=0.0."
            )


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """By path: the modules that have transformers' experts interface, and lists of experts."""
    flags = ("has_gate", "has_bias", "is_transposed", "down_proj")
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, ExpertList) or all(hasattr(module, flag) for flag in flags)
    }


def count_experts(module: Any) -> int:
    """Before its weights are cut."""
    return len(module) * (module.ranks or 1) if isinstance(module, ExpertList) else len(module.down_proj)


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def is_stock_block(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)
