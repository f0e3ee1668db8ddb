"""Activation checkpointing: a module keeps only its input, and runs again in backward.

The options are `recompute` and `recompute_keeps`. The module is a block, or only the block's experts.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sennit.core.randomness import seeded
from sennit.core.replay import Replay
from sennit.core.torch_private import tree_map_only
from sennit.core.world import HOST
from sennit.model.attention import SHAPE_ONLY, use_portable_attention
from sennit.model.ghost import SkipProducts, example_inputs, ghost_of
from sennit.model.input_offload import InputOffload
from sennit.model.patches import Forward, Patch, replace_forward, wrap_forward
from sennit.model.structure import find_block_lists, find_experts


def recompute_in_backward(
    block: nn.Module, device: torch.device, offload: InputOffload | None = None, keeps_attention: bool = False
) -> None:
    # `checkpoint` restores the generators of its positional tensors' devices only, and a block may get none.
    on_device = torch.empty(0, device=device)

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        replay = Replay(keeps_attention)

        def once(_: Tensor, *args: Any) -> Any:
            with replay.running():
                return forward(*args, **kwargs)

        with offload.saving(args) if offload else nullcontext():
            return checkpoint(once, on_device, *args, use_reentrant=False)

    wrap_forward(block, Patch.ACTIVATION_CHECKPOINTING, lambda forward: partial(run, forward))


def outputs_that_backward_never_reads(skeleton: nn.Module) -> set[str]:
    """The experts, by path, on whose output nothing depends that their block keeps for backward.

    Most blocks only add it to the residual, but Gemma-4 puts it through a norm. Found by trial: a ghost runs twice,
    with other outputs. If it cannot run, all outputs count as read.
    """
    try:
        first, second = (_kept_after_experts(skeleton, output) for output in (1.0, 2.0))
    except Exception:  # The inputs are a guess, which a model may refuse in any way.
        return set()

    def is_same(path: str) -> bool:
        pairs = zip(first[path], second.get(path, ()), strict=False)
        return len(first[path]) == len(second.get(path, ())) and all(torch.equal(*pair) for pair in pairs)

    return set(filter(is_same, first))


def _kept_after_experts(skeleton: nn.Module, output: float) -> dict[str, list[Tensor]]:
    ghost, kept, running = ghost_of(skeleton, HOST).requires_grad_(), dict[str, list[Tensor]](), list[str]()
    use_portable_attention(ghost, SHAPE_ONLY)

    def experts(path: str, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        kept[path] = []
        running.append(path)
        return hidden_states + output

    def keep(tensor: Tensor) -> Tensor:
        # A ghost's weights are one expanded zero, and a copy would be as large as the real weight.
        for path in running if tensor.untyped_storage().nbytes() > tensor.itemsize or tensor.numel() == 1 else ():
            kept[path].append(tensor.detach().clone())
        return tensor.detach()

    def leave_block(_block: nn.Module, _inputs: Any, result: Any) -> Any:
        # Each block gets the same input in both runs, so a difference is its own experts' doing.
        running.clear()
        return tree_map_only(
            Tensor,
            lambda each: (
                torch.zeros_like(each).requires_grad_(each.requires_grad).clone() if each.is_floating_point() else each
            ),
            result,
        )

    for path, module in find_experts(ghost).items():
        replace_forward(module, Patch.CALLER, partial(experts, path))
    for block in (block for blocks in find_block_lists(ghost) for block in blocks):
        block.register_forward_hook(leave_block)
    with (
        seeded(0, HOST),
        torch.enable_grad(),
        SkipProducts(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: _),
    ):
        ghost.train()(**example_inputs(ghost))
    return kept
