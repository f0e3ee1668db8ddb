"""Gives Llama-4's experts the interface that the other families share.

Its block scales a copy of each token by its score for every expert, which is zero for all but the chosen, and runs all
experts on all copies. Here the router shows the block only the chosen scores, so the block's own `forward` makes only
those copies, and the experts are told whose they are.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sennit.errors import ModelError


class _Chosen(nn.Module):
    has_gate = is_transposed = True
    has_bias = False
    act_fn: Any
    gate_up_proj: Tensor
    down_proj: Tensor

    def _apply_gate(self, preact: Tensor) -> Tensor:
        gate, up = preact.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        for expert, (up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            rows = top_k_index.T.flatten() == expert
            output[rows] = self._apply_gate(hidden_states[rows] @ up) @ down
        return output


class _Choices:
    """Carries the router's choices to the experts."""

    def note(self, router: Any, _inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        scores, logits = output
        self._index = logits.topk(router.top_k, dim=1).indices
        return scores.gather(1, self._index), logits

    def add(self, _experts: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor, ...]:
        index = vars(self).pop("_index")
        return inputs[0], index, torch.ones_like(index, dtype=inputs[0].dtype)


def is_dense_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def has_row_for_each_choice(experts: nn.Module) -> bool:
    """If so, the input is [k * tokens, hidden]: the copies for all first choices, then those for all second ones."""
    return isinstance(experts, _Chosen)


def route_block(block: Any) -> None:
    choices = _Choices()
    block.experts.__class__ = _chosen_class(block.experts.__class__)
    block.router.register_forward_hook(choices.note)
    block.experts.register_forward_pre_hook(choices.add)


@cache
def _chosen_class(kind: Any) -> type:
    return type(kind.__name__, (_Chosen, kind), {})


def require_routed_if_adapted(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if is_dense_experts(module) and hasattr(module, "lora_scales") and not has_row_for_each_choice(module):
            raise ModelError(f"{path} cannot run on the expert kernel, which adds the updates. Adapt other layers.")
