"""Trials of a model's experts: whether the kernel can stand in for them, and whether backward reads their output."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sennit.core.randomness import seeded
from sennit.core.torch_private import tree_map_only
from sennit.core.world import HOST
from sennit.model.dense_experts import has_row_for_each_choice, is_dense_experts, route_block
from sennit.model.patches import Patch, replace_forward
from sennit.model.structure import find_blocks, find_experts
from sennit.probe.ghost import SHAPE_ONLY, SkipMatmuls, example_inputs, ghost_of, use_portable_attention
from sennit.probe.rule import Unfit, Verdict, trial


def route_dense_experts(model: nn.Module) -> None:
    """Gives each block of Llama-4's kind the shared experts interface, if it then computes what it did."""
    verdicts: dict[type, Verdict[None]] = {}
    for block in model.modules():
        experts: Any = getattr(block, "experts", None)
        if is_dense_experts(experts) and not has_row_for_each_choice(experts):
            if type(block) not in verdicts:
                verdicts[type(block)] = _computes_the_same_when_routed(block)
            if verdicts[type(block)]:
                route_block(block)


@trial
@torch.no_grad()
def _computes_the_same_when_routed(block: Any) -> None:
    """On a copy whose experts are four values wide."""
    experts = block.experts
    count, _, hidden = experts.down_proj.shape
    shapes = {each: each.shape for each in (*block.router.parameters(), *experts.parameters())}
    shapes |= {experts.gate_up_proj: (count, hidden, 8), experts.down_proj: (count, 4, hidden)}
    with seeded(0, HOST):
        values: dict[int, Any] = {id(each): nn.Parameter(torch.randn(shapes[each]) / 8) for each in shapes}
        twin = copy.deepcopy(block, values | {id(block.shared_expert): nn.Tanh()}).eval()
        tokens = torch.randn(1, 4, hidden)
        expected = twin(tokens)[0]
        route_block(twin)
        if not (twin(tokens)[0] - expected).norm() <= 1e-5 * expected.norm():
            raise Unfit("it computes something else when it is routed")


@trial
def kernel_matches_forward(module: Any, with_kernel: Callable[[Any], Callable[..., Tensor]]) -> None:
    """The flags of a class from outside transformers may not say all that its `forward` does."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # One expert's values serve for all, so that a large layer costs little.
    values = {id(p): nn.Parameter((draw(1, *p.shape[1:]) * 0.2).expand(p.shape)) for p in module.parameters()}
    twin = copy.deepcopy(module, values)
    experts = len(twin.down_proj)
    k = min(2, experts)
    hidden = draw(6, twin.down_proj.shape[2 if twin.is_transposed else 1])
    inputs = hidden, draw(6, experts).topk(k).indices, draw(6, k).abs()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        ours = with_kernel(twin)(*inputs)
        theirs = twin.forward(*inputs)
    if not (ours - theirs).norm() <= 1e-4 * theirs.norm():
        raise Unfit("its forward does more than its flags describe")


@trial
def outputs_that_backward_never_reads(skeleton: nn.Module) -> set[str]:
    """The experts, by path, on whose output nothing depends that their block saves for backward.

    Activation checkpointing need not compute those outputs again. Most blocks only add theirs to the residual, but
    Gemma-4 puts it through a norm. A ghost runs twice, with other outputs, and what it saves is compared.
    """
    first = _saved_after_experts(skeleton, 1.0)
    second = _saved_after_experts(skeleton, 2.0)
    unread = set()
    for path, saved in first.items():
        again = second.get(path, [])
        if len(saved) == len(again) and all(map(torch.equal, saved, again)):
            unread.add(path)
    return unread


def _saved_after_experts(skeleton: nn.Module, output: float) -> dict[str, list[Tensor]]:
    ghost = ghost_of(skeleton, HOST).requires_grad_()
    use_portable_attention(ghost, SHAPE_ONLY)
    saved: dict[str, list[Tensor]] = {}
    in_this_block: list[str] = []

    def run_experts(path: str, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        saved[path] = []
        in_this_block.append(path)
        return hidden_states + output

    def save(tensor: Tensor) -> Tensor:
        # A ghost's weights are one expanded zero, and a copy would be as large as the real weight.
        if tensor.untyped_storage().nbytes() > tensor.itemsize or tensor.numel() == 1:
            for path in in_this_block:
                saved[path].append(tensor.detach().clone())
        return tensor.detach()

    def leave_block(_block: nn.Module, _inputs: Any, result: Any) -> Any:
        # Each block gets the same input in both runs, so a difference is its own experts' doing.
        in_this_block.clear()
        return tree_map_only(Tensor, _zeroed, result)

    for path, module in find_experts(ghost).items():
        replace_forward(module, Patch.CALLER, partial(run_experts, path))
    for block in find_blocks(ghost):
        block.register_forward_hook(leave_block)
    with seeded(0, HOST), torch.enable_grad(), SkipMatmuls(), saved_tensors_hooks(save, lambda tensor: tensor):
        ghost.train()(**example_inputs(ghost))
    return saved


def _zeroed(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return torch.zeros_like(tensor).requires_grad_(tensor.requires_grad).clone()
