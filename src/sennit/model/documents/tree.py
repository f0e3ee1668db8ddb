"""A pass's documents as a tree, in which each token that several have in common from their start lies only once.

Such a token has the same hidden states in all of them, so the model runs on one row that has it once. It then counts
as often as it is shared: in the loss, the balance terms and the experts' counts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.branch_attention import Branches, repeat_rows


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """All tensors are in host memory. The row ends in a branch of padding, unless its length is round already."""

    branches: Branches
    origins: Tensor
    """[length]: for each token, one that it stands for, as a place in the flattened rows."""
    places: Tensor
    """[rows, columns]: where each token of the rows lies in the tree. It is -1 for padding."""
    has_label: Tensor
    """[rows, columns]: whether that token predicts a label."""
    by_token: dict[str, Tensor]
    """[1, length] each: `position_ids`, `shift_labels`, and how many `real_tokens` and `labelled_tokens` each is."""
    saved: int
    """How many of the rows' tokens are not computed."""

    @property
    def length(self) -> int:
        return len(self.origins)

    @property
    def shares_labels(self) -> bool:
        return bool((self.by_token["labelled_tokens"] > 1).any())

    def inputs(self, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        """The one row that the model runs on."""
        given = {key: rows[key] for key in ("input_ids", "routed_experts") if rows.get(key) is not None}
        return {key: each.cpu().flatten(0, 1)[None, self.origins] for key, each in given.items()} | self.by_token

    def by_label(self, values: Tensor) -> Tensor:
        """From [1, length] to [rows, columns], with 0 for each token that predicts no label."""
        index = torch.where(self.has_label, self.places, self.length).to(values.device, non_blocking=True)
        return repeat_rows(F.pad(values[0], (0, 1)), 0, index.flatten()).view(index.shape)
