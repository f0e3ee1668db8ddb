"""The all-to-alls of an MoE layer: dispatch takes tokens to their experts' ranks, and combine brings the sums back.

A token travels once to each rank that holds any of its experts, with its choices and routing weights in one message.
Each exchange is started and later waited for, so that the caller can work meanwhile. Backward mirrors that: it starts
where forward waited, and waits where forward started.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sennit.core.stopwatch import waiting_for_peers
from sennit.core.world import Group
from sennit.parallel.expert.placement import Placement

Wait = Callable[[], list[Tensor]]
ALIGNMENT = 16


@dataclass(frozen=True)
class Dispatcher:
    """One layer's exchange, as this rank sees it."""

    group: Group
    tokens: int
    sent: Tensor  # [sum(sent_to)], the token of each row that leaves, by destination
    sent_to: list[int]
    received_from: list[int]
    slots: Tensor  # [sum(sent_to), k], each choice's slot at the row's destination, or past the last
    routed: int
    """How many of the choices that arrive are for experts here."""
    staying: Tensor | None = None
    """If the choices for this rank's own experts are left out of the exchange, their slots: [tokens, k]."""

    @classmethod
    def plan(cls, top_k_index: Tensor, placement: Placement, group: Group, keeps_own: bool = False) -> "Dispatcher":
        ranks, slots = placement.locate(top_k_index)
        staying = slots.masked_fill(ranks != group.index, placement.experts) if keeps_own else None
        ranks = ranks.masked_fill(ranks == group.index, group.size) if keeps_own else ranks
        wanted = torch.zeros(len(top_k_index), group.size + 1, dtype=torch.int64, device=top_k_index.device)
        wanted = wanted.scatter_add_(1, ranks, torch.ones_like(ranks))[:, :-1].T  # [ranks, tokens]
        # The one wait for the device: the exchange needs its sizes on the host.
        totals = group.all_gather(torch.stack([wanted.count_nonzero(dim=1), wanted.sum(dim=1)])).cpu()  # [from, 2, to]
        sent_to, received_from = totals[group.index, 0].tolist(), totals[:, 0, group.index].tolist()
        destinations, sent = torch.nonzero_static(wanted, size=sum(sent_to)).unbind(1)
        slots = torch.where(ranks[sent] == destinations[:, None], slots[sent], placement.experts).int()
        routed = int(totals[:, 1, group.index].sum())
        return cls(group, len(top_k_index), sent.contiguous(), sent_to, received_from, slots, routed, staying)

    def dispatch(self, hidden: Tensor, top_k_weights: Tensor, meanwhile: Callable[[], None] | None = None) -> Wait:
        """Waiting gives the rows that arrive here: their hidden states, routing weights and slots.

        In backward, `meanwhile` runs while their gradients travel.
        """
        transfer = _Transfer(lambda *rows: self._send(*rows, slots=self.slots), self._send_back, meanwhile)
        return transfer.start(hidden, top_k_weights)

    def combine(self, results: Tensor) -> Wait:
        """Waiting gives each token's sum over the ranks that it went to: [tokens, hidden]."""
        return _Transfer(self._send_back, self._send).start(results)

    def _send(self, *by_token: Tensor, slots: Tensor | None = None) -> Wait:
        message = _Message.empty(len(self.sent), [*by_token, *([] if slots is None else [slots])])
        for rows, column in zip(by_token, message.columns, strict=False):
            torch.index_select(rows.detach(), 0, self.sent, out=column)
        if slots is not None:
            message.columns[-1].copy_(slots)
        return self._all_to_all(message, self.sent_to, self.received_from)

    def _send_back(self, *by_row: Tensor) -> Wait:
        wait = self._all_to_all(_Message.of(by_row), self.received_from, self.sent_to)
        return lambda: [self._sum_by_token(rows) for rows in wait()]

    def _sum_by_token(self, rows: Tensor) -> Tensor:
        total = torch.zeros(self.tokens, rows.shape[1], dtype=torch.float32, device=rows.device)
        # A token occurs once in each rank's rows, so rank by rank the order of the sum is fixed.
        for tokens, block in zip(self.sent.split(self.sent_to), rows.split(self.sent_to), strict=True):
            total.index_add_(0, tokens, block.float())
        return total.to(rows.dtype)

    def _all_to_all(self, message: "_Message", sending: list[int], receiving: list[int]) -> Wait:
        arrived = _Message.empty(sum(receiving), message.columns)
        work: Any = dist.all_to_all_single(arrived.rows, message.rows, receiving, sending, self.group.handle, True)

        def wait() -> list[Tensor]:
            with waiting_for_peers():
                work.wait()
            return arrived.columns

        return wait


class _Message(NamedTuple):
    """Tensors of any types side by side in one buffer, so that they take one all-to-all and are written in place."""

    rows: Tensor  # [rows, bytes]
    columns: list[Tensor]
    """Views of `rows`."""

    @classmethod
    def empty(cls, count: int, likes: Sequence[Tensor]) -> "_Message":
        sizes = [like.shape[1] * like.itemsize for like in likes]
        room = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes] if likes[1:] else sizes
        rows = torch.empty(count, sum(room), dtype=torch.uint8, device=likes[0].device)
        parts = zip(itertools.accumulate(room, initial=0), sizes, likes, strict=False)
        return cls(rows, [rows[:, start : start + size].view(like.dtype) for start, size, like in parts])

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "_Message":
        first, *others = tensors
        if not others and first.stride() == (first.shape[1], 1):
            return cls(first.detach().view(torch.uint8), [first])
        message = cls.empty(len(first), tensors)
        for tensor, column in zip(tensors, message.columns, strict=True):
            column.copy_(tensor.detach())
        return message


class _Transfer:
    """An exchange and its reverse, as two nodes for autograd, with other nodes in between."""

    def __init__(self, send: Callable[..., Wait], send_back: Callable[..., Wait], meanwhile: Any = None) -> None:
        self.send, self.send_back, self.meanwhile = send, send_back, meanwhile
        self._wait: Wait | None = None

    def start(self, *tensors: Tensor) -> Wait:
        link = _Start.apply(self, *tensors)
        return lambda: list(_Finish.apply(self, link))

    def begin(self, wait: Wait) -> None:
        self._wait = wait

    def end(self) -> tuple[Tensor, ...]:
        """Lets go of the buffers, since the graph keeps this object until backward."""
        wait, self._wait = self._wait, None
        assert wait is not None
        return tuple(wait())


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.begin(transfer.send(*tensors))
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.transfer.meanwhile is not None:
            ctx.transfer.meanwhile()
        return None, *ctx.transfer.end()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, link: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer, arrived = transfer, tuple(tensor.detach() for tensor in transfer.end())
        ctx.floats = sum(tensor.is_floating_point() for tensor in arrived)
        ctx.mark_non_differentiable(*arrived[ctx.floats :])
        return arrived

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.transfer.begin(ctx.transfer.send_back(*grad_outputs[: ctx.floats]))
        return None, grad_outputs[0].new_empty(0)
