"""Takes tokens to the ranks that hold their experts, and brings the sums back.

A token travels once to each rank that holds any of its experts, with its choices and routing weights in one message.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from sennit.layout import even_share
from sennit.moe.placement import Placement
from sennit.world import Group


@dataclass(frozen=True)
class Trip:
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
    def plan(cls, choices: torch.Tensor, placement: Placement, group: Group) -> "Trip":
        ranks, slots = placement.locate(choices)
        wanted = torch.zeros(len(choices), group.size + 1, dtype=torch.int64, device=choices.device)
        wanted = wanted.scatter_add_(1, ranks, torch.ones_like(ranks))[:, :-1].T  # [ranks, tokens]
        # The one wait for the device: the exchange needs its sizes on the host.
        totals = group.stack(torch.stack([wanted.count_nonzero(dim=1), wanted.sum(dim=1)])).cpu()  # [from, 2, to]
        sent_to, received_from = totals[group.index, 0].tolist(), totals[:, 0, group.index].tolist()
        destinations, sent = torch.nonzero_static(wanted, size=sum(sent_to)).unbind(1)
        slots = torch.where(ranks[sent] == destinations[:, None], slots[sent], placement.experts).int()
        routed = int(totals[:, 1, group.index].sum())
        return cls(group, len(choices), sent.contiguous(), sent_to, received_from, slots, routed)

    def out(self, hidden: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows that arrive here: their hidden states, routing weights and slots."""
        hidden, shares, slots = _Out.apply(self, hidden, shares)
        return hidden, shares, slots.long()

    def back(self, results: torch.Tensor) -> torch.Tensor:
        """Each token's sum over the ranks that it went to: [tokens, hidden]."""
        return _Back.apply(self, results)

    def send(self, *parts: torch.Tensor) -> list[torch.Tensor]:
        return self._exchange(parts, self.sent_to, self.received_from)

    def send_back_and_sum(self, *parts: torch.Tensor) -> list[torch.Tensor]:
        sums = []
        for rows in self._exchange(parts, self.received_from, self.sent_to):
            total = torch.zeros(self.tokens, rows.shape[1], dtype=torch.float32, device=rows.device)
            # A token occurs once in each rank's rows, so rank by rank the order of the sum is fixed.
            for tokens, block in zip(self.sent.split(self.sent_to), rows.split(self.sent_to), strict=True):
                total.index_add_(0, tokens, block.float())
            sums.append(total.to(rows.dtype))
        return sums

    def _exchange(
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


class _Out(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, hidden: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.trip = trip
        arrived = trip.send(hidden.index_select(0, trip.sent), shares.index_select(0, trip.sent), trip.slots)
        ctx.mark_non_differentiable(arrived[2])
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.trip.send_back_and_sum(*gradients[:2])


class _Back(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, results: torch.Tensor) -> torch.Tensor:
        ctx.trip = trip
        return trip.send_back_and_sum(results)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.trip.send(gradient.index_select(0, ctx.trip.sent))


def take_share(
    group: Group, hidden: torch.Tensor, shares: torch.Tensor, choices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """This rank's share of tokens that all of `group` hold. The gradients come back whole."""
    hidden, shares = _TakeShare.apply(group, hidden, shares)
    return hidden, shares, _own_rows(group, choices)


def join_shares(group: Group, rows: torch.Tensor, tokens: int) -> torch.Tensor:
    """Every rank's results, in order: [tokens, hidden]."""
    return _JoinShares.apply(group, rows, tokens)


def _own_rows(group: Group, rows: torch.Tensor) -> torch.Tensor:
    own = even_share(len(rows), group.size, group.index)
    return rows[own.start : own.stop].clone()


def _all_rows(group: Group, rows: torch.Tensor, tokens: int) -> torch.Tensor:
    lengths = [len(even_share(tokens, group.size, index)) for index in range(group.size)]
    padded = rows if len(rows) == lengths[0] else torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return torch.cat([block[:length] for block, length in zip(group.stack(padded), lengths, strict=True)])


class _TakeShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, hidden: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.group, ctx.tokens = group, len(hidden)
        return _own_rows(group, hidden), _own_rows(group, shares)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(_all_rows(ctx.group, gradient, ctx.tokens) for gradient in gradients)


class _JoinShares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, rows: torch.Tensor, tokens: int) -> torch.Tensor:
        ctx.group = group
        return _all_rows(group, rows, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, _own_rows(ctx.group, gradient), None
