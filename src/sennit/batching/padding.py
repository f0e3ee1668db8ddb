"""Finds the padding that a stock language model's own loss cannot depend on, so that no work is spent on it."""

import torch.nn.functional as F
from torch import Tensor

from sennit.batching.batch import IGNORED, Batch, padding_mask

BY_TOKEN = {"input_ids", "attention_mask", "real_tokens", "position_ids", "labels", "shift_labels"}
LENGTH_STEP = 8
"""Rows are cut to a multiple of this, which GPU kernels prefer."""


def needed_tokens(batch: Batch) -> Tensor | None:
    """[rows, length], true up to a row's last real token, or the last that predicts a label. None if that is all."""
    is_real = padding_mask(batch)
    labels = batch.get("shift_labels", batch.get("labels"))
    parts = ((key, value) for key, value in batch.items() if key != "routed_experts")
    is_plain = all(key in BY_TOKEN and isinstance(value, Tensor) and value.ndim == 2 for key, value in parts)
    # On a GPU, asking whether there is any would make the host wait.
    if is_real is None or labels is None or not is_plain or not (is_real.is_cpu and labels.is_cpu):
        return None
    predicts = labels != IGNORED if "shift_labels" in batch else F.pad(labels[:, 1:] != IGNORED, (0, 1))
    is_needed = (is_real | predicts).flip(1).cumsum(1).flip(1) > 0
    return None if is_needed.all() else is_needed


def trimmed(batch: Batch, is_needed: Tensor) -> tuple[Batch, Tensor]:
    """Without the columns at the end that no row needs. One more stays, for the label that the last token predicts."""
    length = -(-(int(is_needed.sum(1).max()) + 1) // LENGTH_STEP) * LENGTH_STEP
    return {key: value[:, :length] for key, value in batch.items() if value is not None}, is_needed[:, :length]


def most_labels(batch: Batch) -> int | None:
    """A bound on the tokens that any loss counts, however the model shifts the labels. None if it needs a wait."""
    labels = batch.get("shift_labels", batch.get("labels"))
    return int((labels != IGNORED).sum()) if isinstance(labels, Tensor) and labels.is_cpu else None
