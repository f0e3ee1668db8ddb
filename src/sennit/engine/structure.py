"""Finds a model's blocks, and refuses models that no layout could train correctly."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sennit.errors import ModelError
from sennit.hf.traits import is_stock_block
from sennit.layout import Layout
from sennit.weights import Weight


def find_block_lists(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost lists of layers. A block is the unit of recomputation and of ZeRO's gathering."""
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


def recompute_in_backward(block: nn.Module, device: torch.device) -> None:
    # `checkpoint` restores the generators of its positional tensors' devices only, and a block may get none.
    forward, on_device = block.forward, torch.empty(0, device=device)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda _, *args: forward(*args, **kwargs), on_device, *args, use_reentrant=False)

    block.forward = recomputed


def check_model(model: nn.Module, weights: list[Weight], layout: Layout) -> None:
    if not any(weight.trainable for weight in weights):
        raise ModelError("The model has no trainable parameter. Set requires_grad on those that should learn.")
    for weight in weights:
        if weight.is_parameter and (not weight.dtype.is_floating_point or weight.dtype.itemsize < 2):
            raise ModelError(f"{weight.name} is {weight.dtype}, which cannot be trained. Use a bf16 or fp32 model.")
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training and layout.ranks > 1:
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
