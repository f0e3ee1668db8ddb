"""Keeps RoPE with dynamic scaling from carrying anything over from one pass to the next."""

from typing import Any

from torch import nn

from sennit.core.weights import own_buffers
from sennit.model.patches import Forward, Patch, around_forward


def forget_earlier_passes(rope: nn.Module) -> None:
    """Dynamic scaling keeps the longest length that it has met, and each rank meets other rows."""
    around_forward(rope, Patch.KERNEL, _afresh, {}, rope)


def _afresh(first: dict[str, Any], rope: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not first:
        numbers = {name: value for name, value in vars(rope).items() if type(value) in (int, float)}
        first.update(numbers | own_buffers(rope))
    for name in [name for name in vars(rope) if name.endswith("_max_seq_len_cached")]:
        delattr(rope, name)
    for name, value in first.items():
        setattr(rope, name, value)
    return forward(*args, **kwargs)
