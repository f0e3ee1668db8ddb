"""The two kinds of experts of Sennit's own layer. Both have the experts interface of transformers.

A choice is an expert's number. Adding `experts` to it marks it as dropped, and `2 * experts` stands for padding.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from sennit.errors import ModelError
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks


class GatedExperts(nn.Module):
    """SwiGLU MLPs in two stacked weights, for the fused kernel."""

    has_gate = True
    has_bias = False
    is_transposed = False
    _apply_gate = GatedSilu()

    def __init__(self, experts: int, hidden: int, width: int) -> None:
        super().__init__()
        # The range that nn.Linear starts from.
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden).uniform_(-1, 1) * hidden**-0.5)
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width).uniform_(-1, 1) * width**-0.5)

    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        stacks = Stacks(self.gate_up_proj, self.down_proj)
        return fused_experts(hidden, top_k_index, top_k_weights, stacks, ExpertsSpec(self._apply_gate))


class GatedMLP(nn.Module):
    """One SwiGLU MLP, as a shared or a residual expert."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class ExpertList(nn.ModuleList):
    """Experts that are any modules from [rows, hidden] to [rows, hidden], and treat each row alone."""

    def __init__(self, experts: Iterable[nn.Module], ranks: int | None = None) -> None:
        """With `ranks`, these are one rank's experts, and that many ranks have as many each."""
        super().__init__(experts)
        self.ranks = ranks

    def forward(self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        return run_modules(list(self), hidden, top_k_index, top_k_weights)


def run_modules(
    experts: Sequence[nn.Module], hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """An expert with no token still runs, so that its gradient is zero, and not missing, wherever it lives."""
    routes = Routes.sort(top_k_index, len(experts))
    ends = [0, *routes.ends.tolist()]
    tokens = routes.tokens[: ends[-1]]
    counts = torch.tensor(ends).diff().tolist()
    rows = hidden.index_select(0, tokens)  # [routed, hidden]
    if experts:
        rows = torch.cat([run_expert(expert, part) for expert, part in zip(experts, rows.split(counts), strict=True)])
    weighted = rows * top_k_weights.flatten()[routes.slots[: ends[-1]], None].float()
    # Not index_add, which would keep `weighted` for backward.
    sums = torch.zeros_like(hidden, dtype=weighted.dtype).scatter_add_(0, tokens[:, None].expand_as(rows), weighted)
    return sums.to(hidden.dtype)


def run_expert(expert: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    output = expert(rows)
    output = output[0] if isinstance(output, tuple) else output
    if output.shape != rows.shape:
        raise ModelError(
            f"An expert made {list(output.shape)} from {list(rows.shape)}. It must keep the shape: "
            f"end it with a layer of {rows.shape[1]} outputs."
        )
    return output
