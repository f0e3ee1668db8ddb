"""A batch is a dict of tensors, with a row for each sequence. These are the ways to count and take its rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from sennit.core.torch_private import tree_map_only
from sennit.errors import DataError

Batch = Mapping[str, Any]
IGNORED = -100
"""The label of a token that is not learned."""


def count_rows(batch: Batch) -> int:
    if not isinstance(batch, Mapping):
        raise DataError(f"A batch is a dict of tensors, such as input_ids and labels, not a {type(batch).__name__}.")
    lengths = {key: len(value) for key, value in batch.items() if _has_rows(key, value)}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The parts of the batch differ in their number of rows: {lengths}. Give each the same.")
    return next(iter(lengths.values()), 0)


def _has_rows(key: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, list | tuple)
    return value.ndim > 0 and not (key == "position_ids" and value.ndim == 2 and len(value) == 1)


def take_rows(batch: Batch, start: int, stop: int) -> Batch:
    return {key: value[start:stop] if _has_rows(key, value) else value for key, value in batch.items()}


def padding_mask(batch: Batch) -> torch.Tensor | None:
    """[rows, length], true for real tokens. Packed rows can have no `attention_mask`, so they give `real_tokens`."""
    mask = batch.get("real_tokens", batch.get("attention_mask"))
    return mask != 0 if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


def count_tokens(batch: Batch) -> int:
    if (mask := padding_mask(batch)) is not None:
        return int(mask.sum())
    # Without padding all rows are equally long, so only proportions matter.
    shapes = [value.shape[:2] for value in batch.values() if isinstance(value, torch.Tensor) and value.ndim > 1]
    return shapes[0].numel() if shapes else count_rows(batch)


def pick_runs(batch: Batch, places: list[int], together: int) -> Batch:
    """The runs of `together` rows at these places, as a batch."""
    runs = [take_rows(batch, place * together, (place + 1) * together) for place in places]
    picked = dict(batch)
    for key, value in batch.items():
        if _has_rows(key, value):
            parts = [run[key] for run in runs]
            picked[key] = torch.cat(parts) if isinstance(value, torch.Tensor) else list(itertools.chain(*parts))
    return picked


def to_device(values: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), values)
