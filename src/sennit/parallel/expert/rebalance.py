"""Moves experts between ranks, with their optimizer state, so that the ranks get about as many tokens each."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from sennit.core.layout import Layout
from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.core.world import Group, World
from sennit.kernels.lean_adamw.step import SplitMaster
from sennit.parallel.expert.apply import ExpertParallel
from sennit.parallel.expert.layer import ShardedExperts
from sennit.parallel.expert.placement import Counts, Placement, add_counts


class Rebalancer:
    """Every rank knows each layer's load, so all find the same placements with no message, also for other stages."""

    def __init__(
        self, experts: ExpertParallel, moments_of: Any, layout: Layout, world: World, every: int | None
    ) -> None:
        """`moments_of(master)` gives the optimizer's tensors that have an element for each of a weight's."""
        self._layers = experts.layers
        self._stacks = experts.stacks
        self._moments_of = moments_of
        self._every = every if layout.ep > 1 else None
        self._device = world.device
        # ZeRO cuts a rank's experts over its replicas, so an expert's old and new homes may be in different EP groups.
        self._stage = world.split(list(zip(*layout.groups("pp"), strict=True))) if self._every else Group()
        self._recent: Counts = tuple((0,) * layer.placement.experts for layer in self._layers)

    def tokens_per_rank(self, tokens_per_expert: Counts) -> Counts:
        return tuple(layer.placement.by_rank(load) for layer, load in zip(self._layers, tokens_per_expert, strict=True))

    def note(self, tokens_per_expert: Counts) -> None:
        if self._every:
            self._recent = add_counts(self._recent, tokens_per_expert)

    def after_update(self, steps: int) -> bool:
        """A collective. Says whether any expert has moved. Gradients do not move, so they must have been cleared."""
        if not self._every or steps % self._every:
            return False
        has_moved = False
        for layer, load in zip(self._layers, self._recent, strict=True):
            placement = layer.placement.evened(load)
            if placement is not layer.placement:
                for weight in self._held(layer):
                    self._move(weight, layer, placement)
                self._adopt(layer, placement)
                has_moved = True
        # Older steps go on counting, for less each time, so that experts do not chase one odd batch.
        self._recent = tuple(tuple(tokens // 2 for tokens in load) for load in self._recent)
        return has_moved

    def state(self) -> dict[str, Any] | None:
        held = [layer.placement.held for layer in self._layers]
        return {"held": held, "recent": self._recent} if self._every else None

    def restore(self, state: Mapping[str, Any] | None, kept: Collection[Weight]) -> None:
        """A collective. Only the `kept` weights move. The caller then loads the others, and the optimizer state."""
        if not self._every or state is None:
            return
        self._recent = state["recent"]
        for layer, held in zip(self._layers, state["held"], strict=True):
            if len(held) == layer.group.size > 1:
                for weight in (weight for weight in self._held(layer) if weight in kept):
                    self._move(weight, layer, Placement(held))
                self._adopt(layer, Placement(held))

    def _held(self, layer: Any) -> list[Weight]:
        return [weight for weight in self._stacks[layer].values() if weight.held]

    def _adopt(self, layer: ShardedExperts, placement: Placement) -> None:
        runs = [range(expert, expert + 1) for expert in placement.held[layer.group.index]]
        for weight in self._held(layer):
            weight.region = Region.whole(weight.shape).keep(0, *runs).keep(0, _stored_slots(weight, layer))
        layer.placement = placement

    def _move(self, weight: Weight, layer: ShardedExperts, placement: Placement) -> None:
        master = weight.master
        slots = _stored_slots(weight, layer)
        me = self._stage.index
        ends = self._stage.all_gather(torch.tensor([slots.start, slots.stop], device=self._device)).tolist()
        leaving: list[list[int]] = [[] for _ in ends]
        arriving: list[list[int]] = [[] for _ in ends]
        for (sender, old), (receiver, new) in _transfers(layer.placement, placement, [range(*each) for each in ends]):
            if sender == me:
                leaving[receiver].append(old)
            if receiver == me:
                arriving[sender].append(new)
        remainder = [weight.values.remainder] if isinstance(weight.values, SplitMaster) else []
        _all_to_all_rows([master, *remainder, *self._moments_of(master)], leaving, arriving, self._stage, self._device)


def _stored_slots(weight: Weight, layer: ShardedExperts) -> range:
    """Which of this rank's slots the master has: all, or the run that ZeRO leaves it."""
    stored = weight.region.indices(0)
    first = layer.held.index(stored[0]) if stored else 0
    return range(first, first + len(stored))


Location = tuple[int, int]
"""A rank of the stage, and a row of its master."""


def _transfers(old: Placement, new: Placement, slots: Sequence[range]) -> list[tuple[Location, Location]]:
    """From where to where each stored copy of a moving expert goes. `slots` has what each rank of the stage stores."""
    ep = len(old.held)
    transfers = []
    for receiver, stored in enumerate(slots):
        replica, rank = divmod(receiver, ep)
        for row, slot in enumerate(stored):
            if (expert := new.held[rank][slot]) != old.held[rank][slot]:
                old_rank, old_slot = old.homes[expert]
                candidates = (replica * ep + old_rank, *range(old_rank, len(slots), ep))
                sender = next(each for each in candidates if old_slot in slots[each])
                transfers.append(((sender, slots[sender].index(old_slot)), (receiver, row)))
    return transfers


@torch.no_grad()
def _all_to_all_rows(
    tensors: list[torch.Tensor], leaving: list[list[int]], arriving: list[list[int]], group: Group, device: torch.device
) -> None:
    """Sends these rows of all `tensors` to each rank, and overwrites those with what comes from each.

    It is one message of bytes, because a rank with an empty shard has no moments, and cannot know how many others have.
    """
    sent, received = ([row for rows in by_rank for row in rows] for by_rank in (leaving, arriving))
    columns = [tensor[sent].reshape(len(sent), tensor.shape[1:].numel()).view(torch.uint8) for tensor in tensors]
    widths = [column.shape[1] for column in columns]
    message = torch.cat(columns, dim=1).to(device)
    del columns
    arrived = message.new_empty(len(received), sum(widths))
    dist.all_to_all_single(arrived, message, list(map(len, arriving)), list(map(len, leaving)), group=group.handle)
    for row, values in zip(received, arrived, strict=True):
        for tensor, piece in zip(tensors, values.split(widths), strict=True):
            tensor[row].view(-1).view(torch.uint8).copy_(piece)
