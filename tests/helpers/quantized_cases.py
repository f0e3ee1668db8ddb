"""Models with LoRA whose experts have the values that quantizing leaves."""

import torch

from sennit.kernels.dequantize.formats import NF4
from sennit.model.lora import add_lora


def rounded(matrix, format):
    """From the formats' definitions."""
    levels = torch.tensor(NF4)
    blocks = [(block, block.abs().amax(-1, keepdim=True).clamp(min=1e-30)) for block in matrix.split(64, -1)]
    if format == "int8":
        return torch.cat([(block / (top / 127)).round() * (top / 127) for block, top in blocks], -1)
    return torch.cat([levels[((block / top)[..., None] - levels).abs().argmin(-1)] * top for block, top in blocks], -1)


def adapted(make_model, format=None):
    """With a `format`, the experts have the values that packing leaves."""
    model = make_model()
    for module in (module for module in model.modules() if hasattr(module, "has_gate") and format):
        for stack in (module.gate_up_proj.data, module.down_proj.data):
            stack = stack.mT if module.is_transposed else stack
            stack.copy_(rounded(stack, format))
    model = add_lora(model, 8)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_B" in name:
            parameter.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    return model
