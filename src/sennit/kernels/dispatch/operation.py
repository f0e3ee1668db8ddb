"""The work around an MoE layer's all-to-alls, as an entry in the table of kernels. An implementation is a `Rows`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.kernels.dispatch.rows import BaggedRows, Message, Rows
from sennit.kernels.table import TRIAL_TOKENS, Candidate, Case, Gpu, Operation, random_values

NO_SLOT = 100


@dataclass(frozen=True)
class Dispatch(Operation):
    name = "dispatch"
    hidden: int
    k: int
    ranks: int

    def plain(self) -> Candidate:
        return Candidate("index_add", "torch", Rows)

    def faster(self, gpu: Gpu) -> list[Candidate]:
        on_triton = [Candidate("triton", "triton", _on_triton)] if gpu.runs_triton else []
        return [*on_triton, Candidate("embedding_bag", "torch", BaggedRows)]

    def cases(self, device: torch.device) -> Iterator[Case]:
        yield Case("even routing", self._case(device, TRIAL_TOKENS, range(self.ranks)))
        yield Case("choices for no rank", self._case(device, 1001, range(self.ranks + 1)))
        yield Case("an overloaded rank", self._case(device, 37, range(self.ranks - 1, self.ranks)))
        yield Case("no rows", self._case(device, 3, range(self.ranks, self.ranks + 1)))

    def _case(self, device: torch.device, tokens: int, among: range) -> Callable[[Any, torch.dtype], list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        draw = random_values(device, self.dtype)
        ranks = torch.randint(among.start, among.stop, (tokens, self.k), generator=generator)
        homes = torch.stack([ranks, torch.randint(NO_SLOT, ranks.shape, generator=generator)], dim=2).to(device)
        sent_to = [int((ranks == rank).any(dim=1).sum()) for rank in range(self.ranks)]
        hidden = draw(tokens, self.hidden)
        weights = draw(tokens, self.k)
        returned = draw(sum(sent_to), self.hidden)

        def run(rows: Rows, dtype: torch.dtype) -> list[Tensor]:
            itinerary = rows.plan(homes, sent_to, NO_SLOT)
            inputs = hidden.to(dtype), weights.to(dtype)
            columns = Message.for_columns([*inputs, itinerary.slots]).columns(rows.pack(*inputs, itinerary))
            sums = [rows.sum_by_token(each, itinerary) for each in (returned.to(dtype), columns[1].contiguous())]
            return [*columns, rows.gather(inputs[0], itinerary), *sums]

        return run


def _on_triton() -> Rows:
    from sennit.kernels.dispatch.triton_kernels import TritonRows

    return TritonRows()
