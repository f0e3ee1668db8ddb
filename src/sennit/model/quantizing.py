"""Chooses which stacks of experts are stored packed, and in which format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.kernels.packing import Packing
from sennit.model.lora_targets import EXPERT_MATRICES
from sennit.model.origin import find_origins
from sennit.model.structure import find_experts, joined
from sennit.moe.experts import ExpertList

Shipped = Callable[[Weight, Any], Packing | None]
"""Gets a stack and its module. Gives the form that it has in the model's files, if that is packed."""


def packing_like(like: Packing, weight: Weight, module: Any) -> Packing:
    """For this stack, with blocks that run along its matrices' inputs."""
    rows, columns = reversed(weight.shape[1:]) if module.is_transposed else weight.shape[1:]
    return replace(like, rows=rows, columns=columns, transposed=module.is_transposed)


def choose_packings(model: nn.Module, weights: Sequence[Weight], quantize: str | None, shipped: Shipped | None) -> None:
    """A frozen stack that ships packed stays so, unless `quantize` asks for fewer bits."""
    origins, layers = find_origins(model), find_experts(model)

    def in_files(weight: Weight, module: Any) -> Packing | None:
        origin, path = origins.get(module, (None, ""))
        name = joined(path, weight.slots[0][1])
        return origin.files.packing(name) if origin and origin.in_files(name) and weight.installed.is_meta else None

    stacked = {module for module in layers.values() if not isinstance(module, ExpertList)}
    stacks = [each for each in weights if each.slots[0][0] in stacked and each.slots[0][1] in EXPERT_MATRICES]
    if quantize and not stacks:
        raise ModelError(f"quantize packs stacked experts, and {type(model).__name__} has none. Leave it out.")
    for weight in stacks:
        module = weight.slots[0][0]
        if quantize and weight.trainable:
            raise ModelError(
                f"quantize={quantize!r} packs frozen experts, and {weight.name} trains. Train adapters (--lora-rank), "
                "freeze the experts, or leave quantize out."
            )
        choices = [
            (shipped or in_files)(weight, module),
            packing_like(Packing(quantize, 0, 0), weight, module) if quantize else None,
        ]
        if not weight.trainable:
            weight.packing = min(filter(None, choices), key=lambda packing: packing.bits, default=None)
