"""Measures what each expert adds to its tokens: the routing weight times the norm of the expert's output.

A layer gives only each token's weighted sum over its experts. So while this measures, every choice goes through the
layer as a token of its own, with one expert. It comes back weighted, to the rank that has the token, whichever rank
has the expert. Its norm is taken there, and a token's choices are then added up, so the model goes on as usual.
"""

import torch
from torch import Tensor, nn

from sennit.model.dense_experts import has_row_for_each_choice
from sennit.model.patches import Forward


def run_choices_apart(
    layer: nn.Module, forward: Forward, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer's usual output, and the norm of each choice's part in it: [tokens, k]."""
    k = top_k_index.shape[-1]
    if has_row_for_each_choice(layer):
        output = forward(hidden_states, top_k_index, top_k_weights)  # [k * tokens, hidden]
        return output, _norms(output).view(k, -1).T
    rows = hidden_states.flatten(0, -2).repeat_interleave(k, dim=0)  # [tokens * k, hidden]
    parts = forward(rows, top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)).unflatten(0, (-1, k))
    return parts.sum(dim=1).view(hidden_states.shape), _norms(parts)


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32)
