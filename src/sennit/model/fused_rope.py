"""Gives a stock model's attention a fused RoPE, once a trial has shown that it computes the same.

transformers applies RoPE by a function in each family's module, `apply_rotary_pos_emb`, and an attention layer has no
say in which. So that name stands for the fused one while a patched layer runs, and at no other time.
"""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.weights import own_buffers
from sennit.kernels.rope.operation import Rope
from sennit.kernels.rope.rotation import Rotation, reference_rotate
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.patches import Forward, Patch, wrap_forward

NAME = "apply_rotary_pos_emb"


def fuse_rope(model: nn.Module, kernels: KernelTable, dtype: torch.dtype) -> None:
    buffers = (own_buffers(module) for module in model.modules())
    pair_counts = sorted({len(each) for own in buffers for name, each in own.items() if name.endswith("inv_freq")})
    found: dict[tuple[Any, int], dict[tuple[int, int], Kernel]] = {}
    for module in model.modules():
        forward, width = inspect.unwrap(type(module).forward), getattr(module, "head_dim", None)
        if not (inspect.isfunction(forward) and NAME in forward.__code__.co_names and isinstance(width, int)):
            continue
        if (own := forward.__globals__.get(NAME)) is None:
            continue
        if (own, width) not in found:
            forms = (Rope(dtype, width, pairs, pairs * n) for pairs, n in itertools.product(pair_counts, (2, 1)))
            found[own, width] = {(width, form.angles): kernels.kernel_for(form) for form in forms if _gives(own, form)}
        if by_shapes := found[own, width]:
            fused = partial(_apply, own, by_shapes)
            wrap_forward(module, Patch.KERNEL, partial(partial, _run_with, forward.__globals__, fused))


def _gives(own: Callable[..., Any], form: Rope) -> bool:
    """Whether the model's function is this form of RoPE. Random "angles" show any other use of cos and sin."""
    if 2 * form.pairs > form.width:
        return False
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    query, key = draw(2, 7, 5, form.width), draw(2, 3, 5, form.width)
    cos, sin = draw(2, 5, form.angles), draw(2, 5, form.angles)
    try:
        results = zip(own(query, key, cos, sin), (query, key), strict=True)
        return all(
            torch.allclose(theirs, reference_rotate(heads, cos, sin, form.pairs), atol=1e-5)
            for theirs, heads in results
        )
    except Exception:  # A function that takes other shapes fails in a way of its own.
        return False


def _run_with(names: dict[str, Any], fused: Callable[..., Any], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    own, names[NAME] = names[NAME], fused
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
