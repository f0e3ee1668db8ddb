"""`qat`: a pass sees each weight as the export will round it, with its adapter merged in.

While a block runs, the rounded tensor stands in front of the module's parameter. Backward treats rounding as if it
changed nothing (the straight-through estimator), so updates that are too small to move a code still add up.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.weights import Weight
from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.model.lora.layers import factor_names
from sennit.model.patches import Forward, Patch, around_forward

CHUNK_ELEMENTS = 2**25
"""Rounding needs several fp32 copies of what it works on, so it takes about this many values of a stack at a time."""


def round_in_passes(
    weights: Sequence[Weight], blocks: Sequence[nn.Module], experts: Collection[nn.Module], transposed: Collection[str]
) -> None:
    """`transposed` names the weights whose adapter's update is [inputs, outputs]."""
    # The experts are gathered only when they are called, and a block's other weights when it is.
    owners = {module: owner for owner in (*blocks, *experts) for module in owner.modules()}
    by_owner = defaultdict[nn.Module, dict[Weight, bool]](dict)
    for weight in weights:
        if weight.fake_quant and weight.held:
            by_owner[owners[weight.slots[0][0]]][weight] = weight.name in transposed
    for owner, own in by_owner.items():
        around_forward(owner, Patch.FAKE_QUANT, _with_rounded_weights, own)


def _with_rounded_weights(weights: Mapping[Weight, bool], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as restoring:
        for weight, is_transposed in weights.items():
            module, name = weight.slots[0]
            attributes = vars(module)
            left = right = None
            scales = attributes.get("lora_scales", {})
            if name in scales:
                a, b = (getattr(module, factor) for factor in factor_names(name))
                left, right = update_factors(a, b, scales[name], is_transposed)
                # The module must not add the update a second time.
                attributes["lora_scales"] = {other: scale for other, scale in scales.items() if other != name}
                restoring.callback(attributes.update, lora_scales=scales)
            attributes[name] = _StraightThrough.apply(weight, weight.installed, left, right)
            restoring.callback(attributes.pop, name, None)
        return forward(*args, **kwargs)


def update_factors(a: Tensor, b: Tensor, scale: float, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """Two matrices whose matmul is the update, in the weight's own shape."""
    return (a.mT, b.mT * scale) if is_transposed else (b * scale, a)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Weight, stored: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
        assert weight.fake_quant is not None
        # The expert kernel may write the gradient straight into the main gradient, and give none here.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(left, right)
        dtype = getattr(torch, weight.fake_quant.dtype)
        base = QuantizedStack(stored, weight.quant_format, dtype) if weight.quant_format else stored
        rounded = torch.empty(base.shape, dtype=dtype, device=stored.device)
        length = max(1, CHUNK_ELEMENTS // base.shape[1:].numel() if rounded.ndim == 3 else len(base))
        for start in range(0, len(base), length):
            rows = slice(start, start + length)
            factors = [each[rows] if rounded.ndim == 3 else each for each in (left, right) if each is not None]
            with torch.autocast(stored.device.type, enabled=False):
                rounded[rows] = weight.fake_quant(base[rows], *factors)
        return rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        if gradient is None or left is None:
            return None, gradient, None, None
        return None, gradient if ctx.needs_input_grad[1] else None, gradient @ right.mT, left.mT @ gradient
