"""Has ZeRO 3 all-gather the next weights while the present ones are in use.

Left alone, FSDP overlaps a gather in forward only if the host runs ahead of the device, and the host waits in each
MoE layer. The order is learned from the passes, because a model's own code decides which blocks run, and when.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from sennit.core.torch_private import drop_unused_gather
from sennit.core.world import Group

AHEAD = 2
"""How many FSDP units are prefetched: a block's own experts, and the next block."""


class Prefetcher:
    def __init__(self, units: Sequence[tuple[nn.Module, Group]]) -> None:
        """Takes `Storage`'s units, root last, and hooks into them. Some may have no weights on this rank."""
        *others, (self._root, data) = units
        nested = {inner for module, _ in others for child in module.children() for inner in child.modules()}
        # Only blocks start gathers. A rank may hold none of a layer's experts, and would then start its gathers at
        # another point among the collectives than the ranks that it shares them with.
        self._blocks = {module for module, group in others if group is data and module not in nested}
        self._entered: list[nn.Module] = []
        self._left: list[nn.Module] = []
        self._after_in_forward: dict[nn.Module, list[nn.Module]] = {}
        self._after_in_backward: dict[nn.Module, list[nn.Module]] = {}
        for module, _ in others:
            module.register_forward_pre_hook(lambda module, _: self._entered.append(module))
            module.register_forward_hook(lambda module, *_: self._left.append(module))
        self._root.register_forward_pre_hook(self._begin_pass)
        self._root.register_forward_hook(self._end_pass)

    def _begin_pass(self, *_: object) -> None:
        # Forget the units that activation checkpointing ran again in the last backward.
        self._entered = []
        self._left = []

    def _end_pass(self, *_: object) -> None:
        # A gather for a block that was then skipped would be out of date after the next change of the weights.
        for module in self._blocks:
            for unit in _sharded(self._after_in_forward.get(module, [])):
                drop_unused_gather(unit)
        # The root prefetches nothing in forward: each of a rank's pipeline stages begins with another block.
        self._learn(self._entered, self._after_in_forward)
        self._learn([self._root, *reversed(self._left)], self._after_in_backward)
        for unit in _sharded([*self._entered, self._root]):
            unit.set_modules_to_forward_prefetch(_sharded(self._after_in_forward.get(unit, [])))
            # Given an empty list FSDP would guess, also across stages. Naming the unit itself gathers nothing.
            unit.set_modules_to_backward_prefetch(_sharded(self._after_in_backward.get(unit, [])) or [unit])

    def _learn(self, order: list[nn.Module], after: dict[nn.Module, list[nn.Module]]) -> None:
        """Keeps, for each block, the units up to the next block that have followed it in every pass so far."""
        for place, module in enumerate(order):
            if module in self._blocks or module is self._root:
                following = order[place + 1 : place + 1 + AHEAD]
                if following and following[0] in self._blocks:
                    del following[1:]
                after[module] = [unit for unit in after.get(module, following) if unit in following]


def _sharded(modules: list[nn.Module]) -> list[Any]:
    return [module for module in modules if isinstance(module, FSDPModule)]
