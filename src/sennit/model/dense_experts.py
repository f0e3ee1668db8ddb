"""Gives Llama-4's experts the interface that the other families share.

Its block scales a copy of each token by its score for every expert, which is zero for all but the chosen, and runs all
experts on all copies. Here the router shows the block only the chosen scores, so the block's own `forward` makes only
those copies, and the experts are told whose they are.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.randomness import seeded
from sennit.core.world import HOST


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


def route_dense_experts(model: nn.Module) -> None:
    """The model computes what it did. A block for which a trial does not show that stays as it is."""
    verdicts: dict[type, bool] = {}
    for block in model.modules():
        experts: Any = getattr(block, "experts", None)
        if is_dense_experts(experts) and not isinstance(experts, _Chosen):
            if type(block) not in verdicts:
                verdicts[type(block)] = _gives_the_same(block)
            if verdicts[type(block)]:
                _route(block)


def _route(block: Any) -> None:
    choices, block.experts.__class__ = _Choices(), _chosen_class(block.experts.__class__)
    block.router.register_forward_hook(choices.note)
    block.experts.register_forward_pre_hook(choices.add)


@cache
def _chosen_class(kind: Any) -> type:
    return type(kind.__name__, (_Chosen, kind), {})


@torch.no_grad()
def _gives_the_same(block: Any) -> bool:
    """On a copy whose experts are four values wide."""
    try:
        with seeded(0, HOST):
            count, _, hidden = block.experts.down_proj.shape
            shapes = {each: each.shape for each in (*block.router.parameters(), *block.experts.parameters())}
            shapes |= {block.experts.gate_up_proj: (count, hidden, 8), block.experts.down_proj: (count, 4, hidden)}
            values: dict[int, Any] = {id(each): nn.Parameter(torch.randn(shapes[each]) / 8) for each in shapes}
            twin, tokens = (
                copy.deepcopy(block, values | {id(block.shared_expert): nn.Tanh()}),
                torch.randn(1, 4, hidden),
            )
            expected = twin.eval()(tokens)[0]
            _route(twin)
            return bool((twin(tokens)[0] - expected).norm() <= 1e-5 * expected.norm())
    except Exception:  # A block of another shape can fail in any way.
        return False
