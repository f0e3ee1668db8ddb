"""The all-to-alls of an MoE layer: dispatch takes tokens to their experts' ranks, and combine brings the sums back.

A token travels once to each rank that holds any of its experts, with its choices and routing weights in one message.
Each exchange is started and later waited for, so that the caller can work meanwhile. Backward mirrors that: it starts
where forward waited, and waits where forward started.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sennit.core.stopwatch import waiting_for_peers
from sennit.core.world import Group
from sennit.kernels.dispatch.rows import Itinerary, Message, Rows

Wait = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Exchange:
    """The exchange of a run of one layer's tokens, as this rank sees it."""

    group: Group
    rows: Rows
    itinerary: Itinerary
    received_from: list[int]
    routed: int
    """How many of the choices that arrive are for experts here."""

    @classmethod
    def plan(
        cls, homes: Tensor, experts: int, group: Group, rows: Rows, halves_from: int | None = None
    ) -> list["Exchange"]:
        """One for all the tokens, or one for each half of them. `homes` are from `Placement.locate`: [tokens, k, 2].

        There are two if, over all ranks, an expert then still gets `halves_from` rows from each half on average.
        """
        half = -(-len(homes) // 2)
        # How many of each token's choices are for each rank. The extra rank is for choices that go nowhere.
        choices = homes.new_zeros(group.size + 1, 2 * half).scatter_(0, homes[..., 0].T, 1, reduce="add")
        choices = choices.view(group.size + 1, 2, half)
        # The one host synchronization: the all-to-all needs its sizes on the host.
        totals = group.all_gather(torch.stack([choices.count_nonzero(dim=2), choices.sum(dim=2)])).cpu().numpy()
        row_counts = totals[:, 0, :-1]  # [from, to, half]
        choice_counts = totals[:, 1, :-1]

        parts: Any = [homes]
        if halves_from is not None and choice_counts.sum() >= 2 * halves_from * experts:
            parts = homes.split([half, len(homes) - half])
        else:
            row_counts = row_counts.sum(axis=2, keepdims=True)
            choice_counts = choice_counts.sum(axis=2, keepdims=True)
        exchanges = []
        for part, its_homes in enumerate(parts):
            itinerary = rows.plan(its_homes, row_counts[group.index, :, part].tolist(), experts)
            received_from = row_counts[:, group.index, part].tolist()
            routed = int(choice_counts[:, group.index, part].sum())
            exchanges.append(cls(group, rows, itinerary, received_from, routed))
        return exchanges

    def dispatch(self, hidden: Tensor, top_k_weights: Tensor, meanwhile: Callable[[], None] | None = None) -> Wait:
        """Waiting gives the rows that arrive here: their hidden states, routing weights and slots.

        In backward, `meanwhile` runs while their gradients travel.
        """
        return _Transfer(self._send_message, self._send_back, meanwhile).start(hidden, top_k_weights)

    def combine(self, results: Tensor) -> Wait:
        """Waiting gives each token's sum over the ranks that it went to: [tokens, hidden]."""
        return _Transfer(self._send_back, self._send).start(results)

    def _send_message(self, hidden: Tensor, top_k_weights: Tensor) -> Wait:
        message = Message.for_columns([hidden, top_k_weights, self.itinerary.slots])
        buffer = self.rows.pack(hidden, top_k_weights, self.itinerary)
        wait = self._all_to_all(buffer, self.itinerary.sent_to, self.received_from)
        return lambda: message.columns(wait())

    def _send(self, by_token: Tensor) -> Wait:
        wait = self._all_to_all(self.rows.gather(by_token, self.itinerary), self.itinerary.sent_to, self.received_from)
        return lambda: [wait()]

    def _send_back(self, *by_row: Tensor) -> Wait:
        """Each tensor travels as it is. One message for all would cost a copy of the largest."""
        waits = [self._all_to_all(rows.contiguous(), self.received_from, self.itinerary.sent_to) for rows in by_row]
        return lambda: [self.rows.sum_by_token(wait(), self.itinerary) for wait in waits]

    def _all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Callable[[], Tensor]:
        arrived = rows.new_empty(sum(receiving), rows.shape[1])
        work: Any = dist.all_to_all_single(arrived, rows, receiving, sending, self.group.handle, async_op=True)

        def wait() -> Tensor:
            with waiting_for_peers():
                work.wait()
            return arrived

        return wait


class _Transfer:
    """An exchange and its reverse, as two nodes for autograd, with other nodes in between."""

    def __init__(self, send: Callable[..., Wait], send_back: Callable[..., Wait], meanwhile: Any = None) -> None:
        self.send = send
        self.send_back = send_back
        self.meanwhile = meanwhile
        self._wait: Wait | None = None

    def start(self, *tensors: Tensor) -> Wait:
        link = _Start.apply(self, *tensors)
        return lambda: list(_Finish.apply(self, link))

    def begin(self, wait: Wait) -> None:
        self._wait = wait

    def end(self) -> tuple[Tensor, ...]:
        """Lets go of the buffers, since the graph keeps this object until backward."""
        wait = self._wait
        self._wait = None
        assert wait is not None
        return tuple(wait())


class _Start(torch.autograd.Function):
    """Its result has no values. It only links the two nodes."""

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        ctx.set_materialize_grads(False)
        transfer.begin(transfer.send(*tensors))
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _link: None) -> tuple[Tensor | None, ...]:
        if ctx.transfer.meanwhile is not None:
            ctx.transfer.meanwhile()
        return None, *ctx.transfer.end()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, link: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        arrived = transfer.end()
        ctx.set_materialize_grads(False)
        ctx.floats = [(each.shape, each.dtype, each.device) for each in arrived if each.is_floating_point()]
        ctx.mark_non_differentiable(*arrived[len(ctx.floats) :])
        return arrived

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[None, None]:
        # The other ranks wait for every gradient, also for one that nothing here has made.
        gradients = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(grad_outputs, ctx.floats, strict=False)
        ]
        ctx.transfer.begin(ctx.transfer.send_back(*gradients))
        return None, None
