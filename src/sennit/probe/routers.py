"""Trials of a model's routers: whether they can be given routes, and whether our balance term is the family's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.world import HOST
from sennit.model.structure import count_experts, find_experts
from sennit.probe.ghost import SHAPE_ONLY, SkipMatmuls, example_inputs, ghost_of, use_portable_attention
from sennit.probe.rule import Unfit, trial

Following = Callable[[Tensor], AbstractContextManager[None]]
"""Within it, a model's routers choose the experts that it is given: [rows, length, MoE layers, k]."""


@trial
@torch.no_grad()
def follows_given_routes(skeleton: nn.Module, replay_on: Callable[[nn.Module], Following]) -> int:
    """A ghost runs freely, and then on given routes. Finds how many experts a token has."""
    ghost = ghost_of(skeleton, HOST).eval()
    use_portable_attention(ghost, SHAPE_ONLY)
    layers = find_experts(ghost)
    if not layers:
        raise Unfit("the model has no MoE layers")
    chosen: dict[str, Tensor] = {}

    def note(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        chosen[path] = (args[1] if len(args) > 1 else kwargs["top_k_index"]).flatten(0, -2).long()

    for path, layer in layers.items():
        layer.register_forward_pre_hook(partial(note, path), with_kwargs=True)
    with SkipMatmuls():
        ghost(**example_inputs(ghost))
        tokens, k = next(iter(chosen.values())).shape
        given = (torch.arange(tokens)[:, None] + torch.arange(k)) % min(map(count_experts, layers.values()))
        with replay_on(ghost)(given[None, :, None].expand(1, -1, len(chosen), -1)):
            ghost(**example_inputs(ghost))
    for path in layers:
        if path not in chosen or not torch.equal(chosen[path], given):
            raise Unfit(f"the router of {path} does not choose its experts by a top-k")
    return k


@trial
def matches_family_balance(ours: Callable[[Tensor, Tensor], Tensor], theirs: Any, experts: int, k: int) -> None:
    """`theirs` is a family's `load_balancing_loss_func`. `ours` takes the logits, and which tokens are real."""
    logits = torch.randn(2, 6, experts, generator=torch.Generator().manual_seed(0))  # [layers, tokens, experts]
    is_token = torch.arange(6) < 5
    if not ours(logits, is_token).allclose(theirs(tuple(logits), experts, k, is_token[None].long())):
        raise Unfit("its balance loss has another formula")
