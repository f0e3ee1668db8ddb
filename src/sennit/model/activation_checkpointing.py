"""Activation checkpointing: a block keeps only its input, and runs again in backward. The option is `recompute`."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sennit.model.patches import Forward, Patch, wrap_forward


def recompute_in_backward(block: nn.Module, device: torch.device) -> None:
    # `checkpoint` restores the generators of its positional tensors' devices only, and a block may get none.
    on_device = torch.empty(0, device=device)

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda _, *args: forward(*args, **kwargs), on_device, *args, use_reentrant=False)

    wrap_forward(block, Patch.ACTIVATION_CHECKPOINTING, lambda forward: partial(run, forward))
