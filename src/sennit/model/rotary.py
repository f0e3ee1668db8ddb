"""Rotary embeddings whose frequencies follow the longest row of a pass (longrope), or of earlier ones (dynamic)."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.weights import own_buffers, own_parameters
from sennit.model.patches import Forward, Patch, wrap_forward

FAR = 2**24
"""A position past any model's threshold."""


def length_dependent_rotaries(model: nn.Module) -> list[nn.Module]:
    """Found by trial: a row's angles change when a far longer row shares its pass."""
    rotaries = (module for module in model.modules() if hasattr(module, "rope_type") and not own_parameters(module))
    return [rotary for rotary in rotaries if any(_trials(rotary))]


def _trials(rotary: Any) -> Iterator[bool]:
    layer_types = [(kind,) for kind in rotary.rope_type] if isinstance(rotary.rope_type, dict) else [()]
    for layer_type in layer_types:
        # Multimodal models have three positions for a token. The shape that a module does not take fails.
        for axes in ((), (3,)):
            with suppress(Exception), torch.no_grad():
                twin, like = copy.deepcopy(rotary).cpu(), torch.zeros(2, 2, 1)
                alone, beside = (
                    twin(like, torch.tensor([[0, 1], [0, last]]).expand(*axes, 2, 2), *layer_type) for last in (1, FAR)
                )
                first, second = (angles[0] if isinstance(angles, tuple) else angles for angles in (alone, beside))
                yield not torch.equal(first[..., 0, :, :], second[..., 0, :, :])


def forget_earlier_passes(rotary: nn.Module) -> None:
    """Dynamic scaling keeps the longest length that it has met, and each rank meets other rows."""
    wrap_forward(rotary, Patch.KERNEL, partial(partial, _afresh, {}, rotary))


def _afresh(first: dict[str, Any], rotary: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not first:
        numbers = {name: value for name, value in vars(rotary).items() if type(value) in (int, float)}
        first.update(numbers | own_buffers(rotary))
    for name in [name for name in vars(rotary) if name.endswith("_max_seq_len_cached")]:
        delattr(rotary, name)
    for name, value in first.items():
        setattr(rotary, name, value)
    return forward(*args, **kwargs)
