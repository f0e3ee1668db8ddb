"""Keeps a stock model's attention off cuDNN, which makes a new plan for each shape that it meets."""

from typing import Any

from torch import nn

from sennit.kernels.attention import cudnn_attention
from sennit.model.patches import Forward, Patch, around_forward


def avoid_cudnn_attention(block: nn.Module) -> None:
    """Rows are cut to their longest, so the model's own attention meets a new shape in nearly every pass."""

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with cudnn_attention(False):
            return forward(*args, **kwargs)

    around_forward(block, Patch.ATTENTION_BACKEND, run)
