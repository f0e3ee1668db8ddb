"""Hands the dense parts of each block to torch.compile. Experts, routers and collectives stay outside the graphs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import dynamo_settings, forward_hooks
from sennit.model.patches import Patch, wrap_forward
from sennit.model.structure import find_experts
from sennit.model.traits import find_routers
from sennit.moe.routers import Router

# Layers of one class share their graphs. By default, a graph is then reused for a layer that has other hooks or, under
# FSDP, other settings. A class also needs graphs for several kinds of layer, mask and length, and for evaluation.
SETTINGS = {"skip_nnmodule_hook_guards": False, "skip_fsdp_guards": False, "recompile_limit": 64}


def compile_dense_parts(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Only a part's `forward` is compiled, so what hooks do around it, such as ZeRO's gathering, is never traced."""
    left_out = {*find_experts(model).values(), *(router for router, _ in find_routers(model))}
    left_out.update(module for module in model.modules() if isinstance(module, Router))
    parts = dict.fromkeys(part for block in blocks for part in dense_parts(block, left_out))
    for module in {module for part in parts for module in part.modules()}:
        _leave_additions_out(module, is_part=module in parts)
    for part in parts:
        wrap_forward(part, Patch.COMPILE, lambda forward: partial(_run, torch.compile(forward)))


def dense_parts(module: nn.Module, left_out: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that hold nothing of `left_out`. A lone matmul has nothing to be fused with."""
    if module in left_out or isinstance(module, nn.Linear):
        return
    if left_out.isdisjoint(module.modules()) and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield module
        return
    for child in module.children():
        yield from dense_parts(child, left_out)


def _leave_additions_out(module: nn.Module, is_part: bool) -> None:
    """Tensor parallelism puts its collectives in hooks, and in a `forward` that it sets on the instance."""
    for hooks in forward_hooks(module):
        hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})
    if "forward" in vars(module) and not is_part:
        wrap_forward(module, Patch.COMPILE, torch.compiler.disable)


def _run(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Activation checkpointing must meet the graph that forward met, so a newer and more general one may not go first.
    with dynamo_settings(**SETTINGS):
        return compiled(*args, **kwargs)
