"""Reads a gradient that is spread over ranks."""

import torch

from sennit.errors import ModelError


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The whole fp32 gradient between `backward` and `step`: averaged, unscaled, unclipped. Call it on all ranks."""
    if hasattr(param, "_read_full_gradient"):
        return param._read_full_gradient()
    if not isinstance(param, torch.Tensor):
        raise ModelError(f"safe_get_full_grad got a {type(param).__name__}. Pass one of the model's parameters.")
    return param.grad
