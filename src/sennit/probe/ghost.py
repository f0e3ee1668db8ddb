"""A ghost is a copy of a model that can be run for its structure and shapes, at almost no cost in memory or time.

It is like a copy on the meta device, but a model's own Python code can still read values from it. Each parameter is a
single zero, expanded to its shape, and matmuls are answered with zeros.
"""

import copy
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from sennit.core.torch_private import TorchDispatchMode, tree_leaves
from sennit.model import precision, traits
from sennit.model.patches import Patch, replace_forward
from sennit.model.structure import find_experts

PORTABLE = ("eager", "sdpa")
"""The attention implementations that run on any device, in any type."""
aten = torch.ops.aten
MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.embedding}
SAME_FOR_A_PART = {
    getattr(torch.Tensor, name).__get__ for name in ("dtype", "device", "requires_grad", "is_cuda", "ndim")
}


def ghost_of(skeleton: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Each parameter is one zero, expanded to its shape. The experts hand their input on."""
    values: dict[int, Any] = {}
    exceptions = precision.exceptions(skeleton, dtype)
    for parameter in skeleton.parameters():
        zero = torch.zeros((), dtype=torch.float32 if parameter in exceptions else dtype, device=device)
        values[id(parameter)] = nn.Parameter(zero.expand(parameter.shape), parameter.requires_grad)
    for buffer in skeleton.buffers():
        value = torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device, copy=True)
        values[id(buffer)] = value.to(dtype) if buffer in exceptions else value
    ghost = copy.deepcopy(skeleton, values)
    for experts in find_experts(ghost).values():
        replace_forward(experts, Patch.CALLER, lambda hidden_states, *_, **__: hidden_states.clone())
    traits.take_over_recomputation(ghost)
    return ghost


class SkipMatmuls(TorchDispatchMode):
    """Within it, matmuls and embeddings give zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in MATMULS:
            return func(*args, **kwargs or {})
        likes = tuple((each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in args)
        return torch.zeros_like(_result_of(func, likes), device=args[0].device)


@lru_cache(1024)
def _result_of(matmul: Any, likes: tuple[Any, ...]) -> torch.Tensor:
    """Kept, because a matmul of meta tensors runs in Python, and takes longer than all else in a ghost."""
    return matmul(
        *(torch.empty(like[0], dtype=like[1], device="meta") if isinstance(like, tuple) else like for like in likes)
    )


def example_inputs(model: nn.Module) -> dict[str, Any]:
    """A guess at a small batch: token ids for a model with an embedding, else rows for its first linear layer."""
    ids = torch.ones(2, 4, dtype=torch.int64)
    if traits.stock_model(model) is not None:
        return {"input_ids": ids, **traits.training_keywords(model)}
    first = next((module for module in model.modules() if isinstance(module, nn.Embedding | nn.Linear)), None)
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [p.name for p in named[:1]] or ["input_ids"]
    inputs = {names[0]: torch.ones(2, 4, first.in_features) if isinstance(first, nn.Linear) else ids}
    return inputs | {p.name: ids for p in named[1:] if p.default is p.empty}


class ParameterReads(TorchFunctionMode):
    """Reports each use of a parameter for which a part of it would not do, and the function that it goes to."""

    def __init__(self, note: Callable[[nn.Parameter, Callable[..., Any]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)) if func not in SAME_FOR_A_PART else ():
            if isinstance(leaf, nn.Parameter):
                self._note(leaf, func)
        return func(*args, **kwargs or {})


def use_portable_attention(skeleton: nn.Module, name: str = "eager", keep: tuple[str, ...] = PORTABLE) -> None:
    """Flash attention needs a GPU and 16 bits, so a copy on the CPU gets the attention `name` in its place."""
    for module in skeleton.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) not in (None, *keep):
            config._attn_implementation = name


def _shape_of_attention(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **__: Any) -> Any:
    """What a fused kernel returns, without its values. It reads all three inputs, since a trace follows them."""
    rows, heads, length, _width = query.shape
    return (query.sum() + key.sum() + value.sum()).expand(rows, length, heads, value.shape[-1]).contiguous(), None


SHAPE_ONLY = "sennit_shape_only"
AttentionInterface.register(SHAPE_ONLY, _shape_of_attention)
