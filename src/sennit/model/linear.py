"""Recognises linear layers."""

from typing import Any

from torch import nn

from sennit.core.weights import own_parameters


def is_linear(module: nn.Module) -> bool:
    """An nn.Linear or GPT-2's Conv1D, with a weight and a `forward` that nothing has replaced."""
    is_plain = own_parameters(module).get("weight") is not None and "forward" not in vars(module)
    return is_plain and (isinstance(module, nn.Linear) or hasattr(module, "nf"))


def output_dim(linear: nn.Module) -> int:
    return 0 if isinstance(linear, nn.Linear) else 1


def widths(linear: Any) -> tuple[int, int]:
    """Of the input and the output."""
    dim = output_dim(linear)
    return linear.weight.shape[1 - dim], linear.weight.shape[dim]


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it runs `nn.Linear`'s own `forward`, on a weight that is a parameter."""
    return getattr(module.forward, "__func__", None) is nn.Linear.forward and "weight" in own_parameters(module)
