"""Which rows leave a rank, the message that they travel in, and their sum by token, in PyTorch's operators."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 32
"""Bytes. A message's columns start at multiples of this, so that kernels can read them in place with wide loads."""


class Itinerary(NamedTuple):
    """Where a rank's tokens go. A token has one row for each rank that holds any of its experts."""

    tokens: int
    sent_to: list[int]
    sent: Tensor  # [rows], the token of each row, by destination
    slots: Tensor  # [rows, k] in int16 or int32, each choice's slot at the row's destination, or past the last
    places: Tensor | None = None  # [tokens, k], each of a token's rows once, and -1 in the other places


class Message(NamedTuple):
    """The layout of matrices of any types side by side in one buffer of bytes, so that they take one all-to-all."""

    starts: list[int]
    sizes: list[int]
    dtypes: list[torch.dtype]
    width: int

    @classmethod
    def for_columns(cls, likes: Sequence[Tensor]) -> "Message":
        sizes = [like.shape[1] * like.itemsize for like in likes]
        *starts, width = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        return cls(starts, sizes, [like.dtype for like in likes], width)

    def columns(self, buffer: Tensor) -> list[Tensor]:
        """Views of a buffer of [rows, width] bytes."""
        lengths = [length for size in self.sizes for length in (size, -size % ALIGNMENT)]
        return [part.view(dtype) for part, dtype in zip(buffer.split(lengths, dim=1)[::2], self.dtypes, strict=True)]


def slot_type(no_slot: int) -> torch.dtype:
    return torch.int16 if no_slot < 2**15 else torch.int32


class Rows:
    """The plain way, and the fastest on a CPU."""

    def plan(self, homes: Tensor, sent_to: list[int], no_slot: int) -> Itinerary:
        """`homes` [tokens, k, 2] has each choice's rank and its slot there. A rank past the last means none."""
        ranks, slots = homes.unbind(2)
        is_wanted = homes.new_zeros(len(sent_to) + 1, len(homes), dtype=torch.bool).scatter_(0, ranks.T, True)
        destinations, sent = torch.nonzero_static(is_wanted[:-1], size=sum(sent_to)).unbind(1)
        slots = torch.where(ranks[sent] == destinations[:, None], slots[sent], no_slot).to(slot_type(no_slot))
        return Itinerary(len(homes), sent_to, sent.contiguous(), slots)

    def pack(self, hidden: Tensor, top_k_weights: Tensor, itinerary: Itinerary) -> Tensor:
        """The message of a dispatch: for each row its hidden state, routing weights and slots."""
        message = Message.for_columns([hidden, top_k_weights, itinerary.slots])
        buffer = hidden.new_empty(len(itinerary.sent), message.width, dtype=torch.uint8)
        of_hidden, of_weights, of_slots = message.columns(buffer)
        torch.index_select(hidden.detach(), 0, itinerary.sent, out=of_hidden)
        torch.index_select(top_k_weights.detach(), 0, itinerary.sent, out=of_weights)
        of_slots.copy_(itinerary.slots)
        return buffer

    def gather(self, by_token: Tensor, itinerary: Itinerary) -> Tensor:
        return by_token.index_select(0, itinerary.sent)

    def sum_by_token(self, rows: Tensor, itinerary: Itinerary) -> Tensor:
        total = torch.zeros(itinerary.tokens, rows.shape[1], dtype=torch.float32, device=rows.device)
        # A token occurs once in each rank's rows, so rank by rank the order of the sum is fixed.
        for tokens, block in zip(itinerary.sent.split(itinerary.sent_to), rows.split(itinerary.sent_to), strict=True):
            total.index_add_(0, tokens, block.float())
        return total.to(rows.dtype)


class BaggedRows(Rows):
    """Sums in one kernel, `embedding_bag`, in place of two for each rank and an fp32 total."""

    def plan(self, homes: Tensor, sent_to: list[int], no_slot: int) -> Itinerary:
        itinerary = super().plan(homes, sent_to, no_slot)
        # A row takes the place of the first choice that it serves.
        first_choices = (itinerary.slots < no_slot).int().argmax(dim=1)
        places = itinerary.sent.new_full(homes.shape[:2], -1)
        places[itinerary.sent, first_choices] = torch.arange(len(itinerary.sent), device=homes.device)
        return itinerary._replace(places=places)

    def sum_by_token(self, rows: Tensor, itinerary: Itinerary) -> Tensor:
        if (places := itinerary.places) is None or not len(rows):
            return super().sum_by_token(rows, itinerary)
        return F.embedding_bag(places.clamp(min=0), rows, mode="sum", per_sample_weights=(places >= 0).to(rows.dtype))
