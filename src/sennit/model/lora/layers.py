"""Low-rank updates (LoRA) as parameters of the module whose weight they update.

The weight `w` acts as `w + scale * B @ A`. `w_lora_A` is [rank, in] and `w_lora_B` is [out, rank], or for stacked
experts a stack of those. The model keeps its structure, so each kind of parallelism finds what it found without them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.core.torch_private import view_without_alias


def factor_names(weight: str) -> tuple[str, str]:
    return f"{weight}_lora_A", f"{weight}_lora_B"


def attach(module: Any, weight: str, a: nn.Parameter, b: nn.Parameter, scale: float) -> None:
    """The expert kernel finds the update by itself. Another module needs `adapt_linear` or `adapt_weight` too."""
    for name, factor in zip(factor_names(weight), (a, b), strict=True):
        module.register_parameter(name, factor)
    module.lora_scales = getattr(module, "lora_scales", {}) | {weight: scale}


def factors(module: Any, weight: str) -> tuple[Any, Any]:
    """A, and B with the scale in it. Both are None if the weight has no update."""
    if weight not in vars(module).get("lora_scales", ()):
        return None, None
    a, b = (getattr(module, name) for name in factor_names(weight))
    return a, b * module.lora_scales[weight]


@contextmanager
def without_updates(model: nn.Module) -> Iterator[None]:
    scales = {module: vars(module)["lora_scales"] for module in model.modules() if "lora_scales" in vars(module)}
    try:
        for module, own in scales.items():
            vars(module)["lora_scales"] = dict.fromkeys(own, 0.0)
        yield
    finally:
        for module, own in scales.items():
            vars(module)["lora_scales"] = own


class AdaptedLinear(nn.Module):
    lora_dropout: float
    lora_scales: dict[str, float]

    def add_update(self, output: Tensor, input: Tensor) -> Tensor:
        a, b = factors(self, "weight")
        if a is None:
            return output  # `qat` has merged it into the weight.
        return output + F.linear(F.linear(F.dropout(input, self.lora_dropout, self.training), a), b)

    def forward(self, input: Tensor) -> Tensor:
        is_plain = getattr(super().forward, "__func__", None) is nn.Linear.forward and type(input) is Tensor
        if is_plain and "weight" in self.lora_scales and input.is_cuda and not torch.is_autocast_enabled("cuda"):
            return _linear_onto_update(self, input)
        return self.add_update(super().forward(input), input)


def _linear_onto_update(linear: Any, input: Tensor) -> Tensor:
    """The large GEMM, which has bandwidth to spare, adds its result to the update. A separate sum takes 3 passes."""
    a, b = factors(linear, "weight")
    rows = input.reshape(-1, input.shape[-1])
    output = F.linear(F.linear(F.dropout(rows, linear.lora_dropout, linear.training), a), b, linear.bias)
    output.addmm_(rows, linear.weight.T)
    # As in `matmul`, the result is no view: FSDP would lose its hook on one that the model then changed in place.
    return view_without_alias(output, (*input.shape[:-1], output.shape[1]))


def adapt_linear(module: Any, dropout: float) -> None:
    module.__class__ = _adapted_class(module.__class__)
    module.lora_dropout = dropout


@cache
def _adapted_class(kind: Any) -> type:
    return type(f"Adapted{kind.__name__}", (AdaptedLinear, kind), {})


def adapt_weight(module: nn.Module, weight: str) -> None:
    """For a small matrix that a module uses in its own way, as a router does. Its forward sees the sum."""
    module.register_forward_pre_hook(partial(_show_sum, weight))
    module.register_forward_hook(partial(_hide_sum, weight), always_call=True)


def _show_sum(weight: str, module: nn.Module, _inputs: Any) -> None:
    a, b = factors(module, weight)
    if a is not None:
        vars(module)[weight] = getattr(module, weight) + b @ a


def _hide_sum(weight: str, module: nn.Module, *_: Any) -> None:
    vars(module).pop(weight, None)
