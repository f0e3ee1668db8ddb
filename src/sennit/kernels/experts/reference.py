"""The experts' matmul in plain autograd: what the tuned paths must equal."""

import torch

from sennit.kernels.experts.operands import ExpertsSpec, Stacks


def reference_experts(
    hidden: torch.Tensor,  # [tokens, hidden]
    top_k_index: torch.Tensor,  # [tokens, k]
    top_k_weights: torch.Tensor,  # [tokens, k]
    stacks: Stacks,
    spec: ExpertsSpec,
) -> torch.Tensor:
    # With no expert, the result must still depend on the inputs, so that they get gradients of zero.
    output = (hidden * 0 + top_k_weights.sum() * 0).float()
    ups, downs = (
        spec.as_right_operand(stack) + (0 if a is None or b is None else (b @ a).mT)
        for stack, a, b in ((stacks.up, stacks.up_a, stacks.up_b), (stacks.down, stacks.down_a, stacks.down_b))
    )
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        tokens, places = torch.where(top_k_index == expert)
        preact = hidden[tokens] @ up
        if stacks.up_bias is not None:
            preact = preact + stacks.up_bias[expert]
        result = spec.activation(preact) @ down
        if stacks.down_bias is not None:
            result = result + stacks.down_bias[expert]
        output.index_add_(0, tokens, result.float() * top_k_weights[tokens, places, None])
    return output.to(hidden.dtype)
