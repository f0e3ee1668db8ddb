"""Lets `resize_token_embeddings` work on an opened model, whose weights have no values yet."""

from typing import Any

import torch
from torch import Tensor

from sennit.core.region import Region
from sennit.core.weights import Source

CHUNK_ROWS = 8192


class Grown:
    """A table with more rows than its source has. A new row starts as the mean of the old, about as in transformers."""

    def __init__(self, source: Source, shape: torch.Size, reads_parts: bool) -> None:
        """`shape` is the source's. One that draws its values makes the whole table for each read."""
        self._source = source
        self._shape = shape
        self._chunk = CHUNK_ROWS if reads_parts else shape[0]
        self.dtype = source.dtype

    def read(self, name: str, region: Region, stored: Tensor) -> None:
        rows = self._shape[0]
        # A region's runs of rows ascend, so the old ones come first.
        old = region.keep(0, range(sum(len(range(run.start, min(run.stop, rows))) for run in region.runs[0])))
        self._source.read(name, old, stored[: old.shape[0]])
        if old.shape != region.shape:
            total = torch.zeros(region.shape[1:], dtype=torch.float64)
            for start in range(0, rows, self._chunk):
                part = Region(((range(start, min(start + self._chunk, rows)),), *region.runs[1:]))
                self._source.read(name, part, values := torch.empty(part.shape))
                total += values.sum(0, dtype=torch.float64)
            stored[old.shape[0] :] = total / rows


def resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> Any:
    origin = vars(model)["_sennit_origin"]
    before = dict(model.named_modules())
    resized = type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, mean_resizing=False)
    origin.paths |= {
        new: origin.paths[before[path]] for path, new in model.named_modules() if before[path] in origin.paths
    }
    for name, tensor in model.state_dict().items():
        if origin.shapes.get(name, tensor.shape) != tensor.shape:
            origin.shapes_in_source.setdefault(name, origin.shapes[name])
            origin.shapes[name] = tensor.shape
    return resized
