"""Chooses which stacks of experts are stored quantized, and in which format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.model.building.origin import find_origins
from sennit.model.lora.targets import EXPERT_MATRICES
from sennit.model.structure import find_experts, joined
from sennit.moe.experts import ExpertList

Shipped = Callable[[Weight, Any], QuantFormat | None]
"""Gets a stack and its module. Gives the form that it has in the model's files, if that is quantized."""


def format_like(like: QuantFormat, weight: Weight, module: Any) -> QuantFormat:
    """For this stack, with blocks that run along its matrices' inputs."""
    rows, columns = reversed(weight.shape[1:]) if module.is_transposed else weight.shape[1:]
    return replace(like, rows=rows, columns=columns, transposed=module.is_transposed)


def choose_formats(model: nn.Module, weights: Sequence[Weight], quantize: str | None, shipped: Shipped | None) -> None:
    """A frozen stack that ships quantized stays so, unless `quantize` asks for fewer bits."""
    origins = find_origins(model)
    layers = find_experts(model)

    def in_files(weight: Weight, module: Any) -> QuantFormat | None:
        origin, path = origins.get(module, (None, ""))
        name = joined(path, weight.slots[0][1])
        return (
            origin.files.quant_format(name) if origin and origin.in_files(name) and weight.installed.is_meta else None
        )

    stacked = {module for module in layers.values() if not isinstance(module, ExpertList)}
    stacks = [each for each in weights if each.slots[0][0] in stacked and each.slots[0][1] in EXPERT_MATRICES]
    if quantize and not stacks:
        raise ModelError(f"quantize is for stacked experts, and {type(model).__name__} has none. Leave it out.")
    for weight in stacks:
        module = weight.slots[0][0]
        if quantize and weight.trainable:
            raise ModelError(
                f"quantize={quantize!r} is for frozen experts, and {weight.name} trains. Train adapters (--lora-rank), "
                "freeze the experts, or leave quantize out."
            )
        choices = [
            (shipped or in_files)(weight, module),
            format_like(QuantFormat(quantize, 0, 0), weight, module) if quantize else None,
        ]
        if not weight.trainable:
            weight.quant_format = min(filter(None, choices), key=lambda quant_format: quant_format.bits, default=None)
