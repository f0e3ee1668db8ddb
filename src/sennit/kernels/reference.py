"""The experts' product in plain autograd: what the tuned paths must equal."""

import torch

from sennit.kernels.parts import Recipe, Stacks


def reference_experts(
    hidden: torch.Tensor,  # [tokens, hidden]
    choices: torch.Tensor,  # [tokens, k]
    shares: torch.Tensor,  # [tokens, k]
    stacks: Stacks,
    recipe: Recipe,
) -> torch.Tensor:
    # With no expert, the result must still depend on the inputs, so that they get gradients of zero.
    output = (hidden * 0 + shares.sum() * 0).float()
    ups, downs = (
        recipe.as_right_operand(stack) + (0 if a is None or b is None else (b @ a).mT)
        for stack, a, b in ((stacks.up, stacks.up_a, stacks.up_b), (stacks.down, stacks.down_a, stacks.down_b))
    )
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        tokens, places = torch.where(choices == expert)
        first = hidden[tokens] @ up
        if stacks.up_bias is not None:
            first = first + stacks.up_bias[expert]
        result = recipe.activation(first) @ down
        if stacks.down_bias is not None:
            result = result + stacks.down_bias[expert]
        output.index_add_(0, tokens, result.float() * shares[tokens, places, None])
    return output.to(hidden.dtype)
