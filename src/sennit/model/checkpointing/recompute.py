"""Activation checkpointing: a module keeps only its input, and runs again in backward.

The options are `recompute` and `recompute_keeps`. The module is a block, or only the block's experts.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sennit.core.replay import Replay
from sennit.model.checkpointing.input_offload import InputOffload
from sennit.model.patches import Forward, Patch, around_forward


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

    around_forward(block, Patch.ACTIVATION_CHECKPOINTING, run)
