"""A Mixture-of-Experts layer for users' own models."""

import copy
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import nn

from sennit.errors import DataError, OptionError
from sennit.moe.counting import count_choices, switch_loss
from sennit.moe.experts import ExpertList, GatedExperts, GatedMLP, run_expert
from sennit.moe.routers import Router, RouterOptions
from sennit.options import refuse_unknown, require_count


class MoEOutput(NamedTuple):
    output: torch.Tensor
    aux_loss: torch.Tensor
    """This call's Switch loss, which is 1 for an even load."""
    tokens_per_expert: torch.Tensor
    """How many tokens chose each expert, before any were dropped."""


class MoE(nn.Module):
    """Runs in one process as it is. `parallelize` shares its experts out.

    Give `width` for SwiGLU experts on the fused kernel, or `expert` for any others: a module, which is copied, or a
    function that makes one. `shared_experts` more of them see every token. `residual` mixes one more in, by a learned
    two-way softmax. The other keywords are those of `RouterOptions`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        k: int = 2,
        *,
        width: int | None = None,
        expert: nn.Module | Callable[[], nn.Module] | None = None,
        shared_experts: int = 0,
        residual: bool = False,
        **router: Any,
    ) -> None:
        super().__init__()
        refuse_unknown(router, [field.name for field in fields(RouterOptions)], "router option")
        require_count("hidden_size", hidden_size)
        require_count("shared_experts", shared_experts, least=0)
        if (width is None) == (expert is None):
            raise OptionError("An MoE layer needs either width=, for SwiGLU experts, or expert=, for your own.")

        def make_expert() -> nn.Module:
            if expert is None:
                return GatedMLP(hidden_size, width or 0)
            return copy.deepcopy(expert) if isinstance(expert, nn.Module) else expert()

        self.router = Router(hidden_size, num_experts, k, RouterOptions(**router))
        if width is None:
            self.experts: nn.Module = ExpertList(make_expert() for _ in range(num_experts))
        else:
            require_count("width", width)
            self.experts = GatedExperts(num_experts, hidden_size, width)
        self.shared_experts = nn.ModuleList(make_expert() for _ in range(shared_experts))
        self.residual_expert = make_expert() if residual else None
        self.residual_mix = nn.Linear(hidden_size, 2) if residual else None

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None = None) -> MoEOutput:
        """`hidden` is [..., hidden_size]. Where `mask` [...] is 0, a token goes to no expert and takes no capacity."""
        if mask is not None and mask.shape != hidden.shape[:-1]:
            raise DataError(f"The mask has the shape {list(mask.shape)}. It must be {list(hidden.shape[:-1])}.")
        tokens = hidden.reshape(-1, hidden.shape[-1])
        logits, top_k_weights, top_k_index = self.router(tokens, None if mask is None else mask.flatten() != 0)
        output = self.experts(tokens, top_k_index, top_k_weights)
        for shared in self.shared_experts:
            output = output + run_expert(shared, tokens)
        if self.residual_expert is not None and self.residual_mix is not None:
            mix = self.residual_mix(tokens).softmax(dim=-1)
            output = output * mix[:, :1] + run_expert(self.residual_expert, tokens) * mix[:, 1:]
        experts = self.router.experts
        is_token = top_k_index[:, 0] < 2 * experts
        counts = count_choices(top_k_index % experts, is_token, experts)
        # Not a view: FSDP would lose its hook on one if the model then added to it in place.
        output = output.view(hidden.shape).clone()
        probabilities = (self.router.probabilities(logits) * is_token[:, None]).sum(dim=0)
        return MoEOutput(output, switch_loss(counts, probabilities, is_token.sum()), counts)
