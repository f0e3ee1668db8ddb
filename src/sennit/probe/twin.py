"""A twin is a small model of the same class, with seeded weights. Trials that need real values run on one."""

import copy
from typing import Any

import torch
from torch import Tensor

from sennit.probe.ghost import PORTABLE
from sennit.probe.shrink import seeded_model, shrink


def small_twin(model: Any) -> Any:
    """It is in evaluation mode. `model` needs no weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    twin: Any = seeded_model(shrink(config)).eval()
    attention = model.config._attn_implementation
    if attention in PORTABLE:
        twin.set_attn_implementation(attention)
    return twin


def sample_ids(twin: Any, rows: int, length: int) -> Tensor:
    """Ordinary tokens. A twin's special ones are its first and its last."""
    most = min(100, twin.get_input_embeddings().weight.shape[0])
    return torch.randint(3, most, (rows, length), generator=torch.Generator().manual_seed(0))
