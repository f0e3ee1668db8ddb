"""Gives a stock model's attention a fused RoPE.

transformers applies RoPE by a function in each family's module, `apply_rotary_pos_emb`, and an attention layer has no
say in which. So that name stands for the fused one while a patched layer runs, and at no other time.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sennit.kernels.rope.operation import Rope
from sennit.kernels.rope.rotation import Rotation
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.patches import Forward, Patch, around_forward

NAME = "apply_rotary_pos_emb"


def rope_function(layer: nn.Module) -> Callable[..., Any] | None:
    """The function by which this layer's own `forward` applies RoPE, if it does."""
    forward = inspect.unwrap(type(layer).forward)
    if inspect.isfunction(forward) and NAME in forward.__code__.co_names:
        return forward.__globals__.get(NAME)
    return None


def fuse_rope(layer: nn.Module, forms: Sequence[Rope], kernels: KernelTable) -> None:
    """`forms` are those that a trial has shown the layer's function to compute."""
    by_shapes = {(form.width, form.angles): kernels.kernel_for(form) for form in forms}
    names = inspect.unwrap(type(layer).forward).__globals__
    around_forward(layer, Patch.KERNEL, _run_with, names, partial(_apply, names[NAME], by_shapes))


def _run_with(names: dict[str, Any], fused: Callable[..., Any], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    own = names[NAME]
    names[NAME] = fused
    try:
        return forward(*args, **kwargs)
    finally:
        names[NAME] = own


def _apply(own: Callable[..., Any], kernels: dict[tuple[int, int], Kernel], /, *args: Any, **kwargs: Any) -> Any:
    """Any call that is not like the trial's goes to the model's own function."""
    if kwargs or len(args) != 4 or not all(type(each) is Tensor and each.is_cuda for each in args):
        return own(*args, **kwargs)
    query, key, cos, sin = args
    kernel = kernels.get((query.shape[-1], cos.shape[-1]))
    if kernel is None or any(each.dtype != kernel.operation.dtype for each in args) or not _are_usual(*args):
        return own(*args)
    pairs = kernel.operation.pairs  # type: ignore[attr-defined]
    return tuple(Rotation.apply(kernel.implementation, heads, cos, sin, pairs, False) for heads in (query, key))


def _are_usual(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if (query.ndim, key.ndim, cos.ndim) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
        return False
    heads_agree = len(key) == len(query) and key.shape[2:] == query.shape[2:]
    return heads_agree and cos.shape == sin.shape and len(cos) in (1, len(query)) and cos.shape[1] == query.shape[2]
