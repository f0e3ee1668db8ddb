"""The count that a batch's summed loss is divided by: its label tokens, its rows, or what the user's function says."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sennit.batching.batch import IGNORED, Batch, count_rows
from sennit.batching.images import Images
from sennit.errors import DataError

CountFunction = Callable[[Batch], Any]


@dataclass
class LossCounter:
    images: Images
    count_fn: CountFunction | None
    shifts_labels: bool | None
    """Whether a row's first label is never predicted. None until a trial has shown it."""

    def count(self, batch: Batch) -> float:
        if self.count_fn is not None:
            count = float(self.count_fn(batch))
            if not (math.isfinite(count) and count >= 0):
                raise DataError(f"count_fn returned {count}. It must return a number, 0 or more.")
            return count
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return count_rows(self.images.by_row(batch))
        if self.shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

    def check(self, batch: Batch) -> None:
        """A bad count of one rank's own rows has to stop the other ranks too."""
        if self.count_fn is not None:
            self.count(batch)

    def needs_shift_trial(self, batch: Batch) -> bool:
        labels = batch.get("labels")
        is_sequence = isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
        return self.shifts_labels is None and self.count_fn is None and is_sequence
