"""Collectives that autograd can go back through, between what all ranks of a group repeat and what they share out.

They are Megatron's four mappings. The backward of each is its partner's forward: `copy_to` with `reduce_from`, and
`scatter_to` with `gather_from`. The backward of `all_to_all` is the same exchange the other way round.
"""

from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.layout import even_lengths


class Peers(Protocol):
    """A `Group`, or threads that stand in for one in a trial."""

    @property
    def size(self) -> int: ...

    @property
    def index(self) -> int: ...

    def all_reduce(self, tensor: Tensor) -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor: ...

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor: ...


def copy_to(peers: Peers, whole: Tensor) -> Tensor:
    """Each rank will use `whole` for its own share of the work, so the gradients add up."""
    return _Mapping.apply(whole, None, partial(_all_reduce, peers)) if whole.requires_grad and peers.size > 1 else whole


def reduce_from(peers: Peers, share: Tensor) -> Tensor:
    return _Mapping.apply(share, partial(_all_reduce, peers), None) if peers.size > 1 else share


def scatter_to(peers: Peers, whole: Tensor, dim: int) -> Tensor:
    """This rank's even share along `dim`."""
    lengths = even_lengths(whole.shape[dim], peers.size)
    return _Mapping.apply(whole, partial(_own_shard, peers, dim, lengths), partial(_all_gather, peers, dim, lengths))


def gather_from(peers: Peers, part: Tensor, dim: int, lengths: list[int]) -> Tensor:
    """All ranks' parts, of these `lengths` along `dim`, end to end."""
    return _Mapping.apply(part, partial(_all_gather, peers, dim, lengths), partial(_own_shard, peers, dim, lengths))


def all_to_all(peers: Peers, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
    there = (sending, receiving)
    back = (receiving, sending)
    return _Mapping.apply(rows, lambda each: peers.all_to_all(each, *there), lambda each: peers.all_to_all(each, *back))


def _all_reduce(peers: Peers, share: Tensor) -> Tensor:
    return peers.all_reduce(share.clone(memory_format=torch.contiguous_format))


def _own_shard(peers: Peers, dim: int, lengths: list[int], whole: Tensor) -> Tensor:
    return whole.split(lengths, dim)[peers.index].clone()


def _all_gather(peers: Peers, dim: int, lengths: list[int], part: Tensor) -> Tensor:
    # An all-gather takes equal sizes, so a shorter part travels padded.
    if missing := max(lengths) - part.shape[dim]:
        part = F.pad(part.movedim(dim, -1), (0, missing)).movedim(-1, dim)
    parts = zip(peers.all_gather(part), lengths, strict=True)
    return torch.cat([padded.narrow(dim, 0, length) for padded, length in parts], dim)


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, move: Any, move_back: Any) -> Tensor:
        ctx.move_back = move_back
        # Detached, because a model may not change in place a view that was made in here.
        return move(value.detach()).detach() if move else value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.move_back(grad_output) if ctx.move_back else grad_output, None, None
