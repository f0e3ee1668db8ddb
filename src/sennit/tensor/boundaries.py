"""The places where a tensor passes between the part of a model that all ranks repeat and the part that they split."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from sennit.world import Group

Move = Callable[[torch.Tensor], torch.Tensor]


class Exchange(Protocol):
    """What the ranks that split a module do together."""

    size: int
    index: int

    def total(self, part: torch.Tensor) -> torch.Tensor: ...

    def join(self, part: torch.Tensor) -> torch.Tensor:
        """All ranks' parts, side by side in the last dimension."""


class MeshExchange:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.size, self.index = group.size, group.index
        self._mesh = DeviceMesh.from_group(group.handle, device.type)

    def total(self, part: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(part.contiguous(), self._mesh, [Partial()]).full_tensor()

    def join(self, part: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(part.contiguous(), self._mesh, [Shard(part.ndim - 1)]).full_tensor()


def enter(whole: torch.Tensor, exchange: Exchange) -> torch.Tensor:
    """Each rank will use `whole` for its own share of the work, so the gradients add up."""
    return _Cross.apply(whole, None, exchange.total) if whole.requires_grad else whole


def leave(part: torch.Tensor, exchange: Exchange) -> torch.Tensor:
    return _Cross.apply(part, exchange.total, None)


def gather(part: torch.Tensor, exchange: Exchange) -> torch.Tensor:
    return _Cross.apply(part, exchange.join, _own_share(exchange))


def scatter(whole: torch.Tensor, exchange: Exchange) -> torch.Tensor:
    return _Cross.apply(whole, _own_share(exchange), exchange.join)


def _own_share(exchange: Exchange) -> Move:
    return lambda whole: whole.chunk(exchange.size, dim=-1)[exchange.index].clone()


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, move: Move | None, move_back: Move | None) -> torch.Tensor:
        ctx.move_back = move_back
        # Detached, because a model may not change in place a view that was made in here.
        return move(value.detach()).detach() if move else value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.move_back(gradient) if ctx.move_back else gradient, None, None
