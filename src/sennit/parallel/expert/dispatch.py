"""The all-to-alls of an MoE layer: dispatch takes tokens to their experts' ranks, and combine brings the sums back.

A token travels once to each rank that holds any of its experts, with its choices and routing weights in one message.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sennit.core.world import Group
from sennit.parallel.expert.placement import Placement


@dataclass(frozen=True)
class Dispatcher:
    """One layer's exchange, as this rank sees it."""

    group: Group
    tokens: int
    sent: torch.Tensor  # [sum(sent_to)], the token of each row that leaves, by destination
    sent_to: list[int]
    received_from: list[int]
    slots: torch.Tensor  # [sum(sent_to), k], each choice's slot at the row's destination, or past the last
    routed: int
    """How many of the choices that arrive are for experts here."""

    @classmethod
    def plan(cls, top_k_index: torch.Tensor, placement: Placement, group: Group) -> "Dispatcher":
        ranks, slots = placement.locate(top_k_index)
        wanted = torch.zeros(len(top_k_index), group.size + 1, dtype=torch.int64, device=top_k_index.device)
        wanted = wanted.scatter_add_(1, ranks, torch.ones_like(ranks))[:, :-1].T  # [ranks, tokens]
        # The one wait for the device: the exchange needs its sizes on the host.
        totals = group.all_gather(torch.stack([wanted.count_nonzero(dim=1), wanted.sum(dim=1)])).cpu()  # [from, 2, to]
        sent_to, received_from = totals[group.index, 0].tolist(), totals[:, 0, group.index].tolist()
        destinations, sent = torch.nonzero_static(wanted, size=sum(sent_to)).unbind(1)
        slots = torch.where(ranks[sent] == destinations[:, None], slots[sent], placement.experts).int()
        routed = int(totals[:, 1, group.index].sum())
        return cls(group, len(top_k_index), sent.contiguous(), sent_to, received_from, slots, routed)

    def dispatch(
        self, hidden: torch.Tensor, top_k_weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows that arrive here: their hidden states, routing weights and slots."""
        hidden, top_k_weights, slots = _Dispatch.apply(self, hidden, top_k_weights)
        return hidden, top_k_weights, slots.long()

    def combine(self, results: torch.Tensor) -> torch.Tensor:
        """Each token's sum over the ranks that it went to: [tokens, hidden]."""
        return _Combine.apply(self, results)

    def send(self, *parts: torch.Tensor) -> list[torch.Tensor]:
        return self._all_to_all(parts, self.sent_to, self.received_from)

    def send_back_and_sum(self, *parts: torch.Tensor) -> list[torch.Tensor]:
        sums = []
        for rows in self._all_to_all(parts, self.received_from, self.sent_to):
            total = torch.zeros(self.tokens, rows.shape[1], dtype=torch.float32, device=rows.device)
            # A token occurs once in each rank's rows, so rank by rank the order of the sum is fixed.
            for tokens, block in zip(self.sent.split(self.sent_to), rows.split(self.sent_to), strict=True):
                total.index_add_(0, tokens, block.float())
            sums.append(total.to(rows.dtype))
        return sums

    def _all_to_all(
        self, parts: tuple[torch.Tensor, ...], sending: list[int], receiving: list[int]
    ) -> list[torch.Tensor]:
        columns = [_fresh(part).view(torch.uint8) for part in parts]
        message = torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]
        arrived = message.new_empty(sum(receiving), message.shape[1])
        dist.all_to_all_single(arrived, message, receiving, sending, group=self.group.handle)
        pieces = arrived.split([column.shape[1] for column in columns], dim=1)
        return [_fresh(piece).view(part.dtype) for piece, part in zip(pieces, parts, strict=True)]


def _fresh(rows: torch.Tensor) -> torch.Tensor:
    """Rows that can be viewed as another type. `contiguous` is not enough for a slice of one row, or of none."""
    if rows.stride() == (rows.shape[1], 1) and rows.storage_offset() == 0:
        return rows
    return rows.new_empty(rows.shape).copy_(rows)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dispatcher: Dispatcher, hidden: torch.Tensor, top_k_weights: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.dispatcher = dispatcher
        arrived = dispatcher.send(
            hidden.index_select(0, dispatcher.sent), top_k_weights.index_select(0, dispatcher.sent), dispatcher.slots
        )
        ctx.mark_non_differentiable(arrived[2])
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.dispatcher.send_back_and_sum(*grad_outputs[:2])


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dispatcher: Dispatcher, results: torch.Tensor) -> torch.Tensor:
        ctx.dispatcher = dispatcher
        return dispatcher.send_back_and_sum(results)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.dispatcher.send(grad_output.index_select(0, ctx.dispatcher.sent))
