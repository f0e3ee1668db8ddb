"""What a batch must be like to run document by document."""

import torch.nn.functional as F
from torch import Tensor

from sennit.batching.batch import IGNORED, Batch
from sennit.model.documents.documents import document_starts


def is_packed(batch: Batch) -> bool:
    return (starts := document_starts(batch)) is not None and bool(starts.any())


def obstacle(batch: Batch) -> str | None:
    """Why these inputs of a model cannot run document by document, if they cannot."""
    ids = batch.get("input_ids")
    mask = batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return "it has no input_ids"
    for key, value in batch.items():
        if value is None:
            continue
        shapes = [ids.shape, (1, ids.shape[1])] if key == "position_ids" else [ids.shape]
        has_shape = isinstance(value, Tensor) and value.shape[: 2 if key == "routed_experts" else None] in shapes
        if not has_shape and not isinstance(value, int | float):
            return f"its {key} is not one number for each token"
    if mask is None:
        return None
    is_padding = mask == 0
    if (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
        return "it has padding before a row's last token"
    if (labels := next_labels(batch)) is not None and (is_padding & (labels != -100)).any():
        return "its padding has labels other than -100"
    return None


def next_labels(batch: Batch) -> Tensor | None:
    """[rows, length]: the label that each token predicts."""
    labels = batch.get("labels")
    return batch.get("shift_labels", None if labels is None else F.pad(labels[:, 1:], (0, 1), value=IGNORED))
