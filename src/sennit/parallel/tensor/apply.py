"""Gives the split modules their collectives, and fuses the head with the loss, which saves memory at tp=1 too."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from sennit.core.groups import Groups
from sennit.core.world import Group, World
from sennit.errors import ModelError
from sennit.kernels.cross_entropy.operation import CrossEntropy
from sennit.kernels.table import KernelTable
from sennit.model.blueprint import Blueprint
from sennit.model.patches import Patch, replace_forward
from sennit.parallel.tensor.logits import lazy_logits
from sennit.parallel.tensor.plan import TensorPlan
from sennit.parallel.tensor.tables import find_heads
from sennit.parallel.tensor.vocabulary import VocabParallel, split_lookups

log = logging.getLogger("sennit")


class TensorParallel:
    def __init__(
        self, plan: TensorPlan, blueprint: Blueprint, groups: Groups, world: World, kernels: KernelTable
    ) -> None:
        group, self._is_fusing = groups.along("tp"), False
        if group.size > 1:
            decided = plan.splits.slices, plan.splits.partial
            if any(other != decided for other in world.gather_objects(decided)):
                raise ModelError(
                    "The ranks would split the model differently. Pass the same model and tp_plan on every rank."
                )
            if world.rank == 0:
                _warn(plan, group.size)
        ends = {head: VocabParallel(len(head.weight), Group()) for head in find_heads(blueprint.model)}
        ends |= {module: VocabParallel(table.shape[0], group) for table, *_ in plan.tables for module, _ in table.slots}
        # ZeRO frees a block's weights when the block returns, which is before the loss would need them.
        in_blocks = {module for block in blueprint.blocks for module in block.modules()}
        for module, split in ends.items():
            if isinstance(module, nn.Embedding):
                split_lookups(module, split)
            else:
                held, has_bias = -(-split.total // split.group.size), getattr(module, "bias", None) is not None
                split = replace(split, kernel=kernels.kernel_for(CrossEntropy(blueprint.dtype, held, has_bias)))
                replace_forward(module, Patch.SHARDING, partial(self._head, module, split, module not in in_blocks))
        for pairing, module_split in plan.splits.split.items():
            module_split.install(blueprint.model.get_submodule(pairing.root), group)

    @contextmanager
    def fusing_loss(self, most_labels: int | None) -> Iterator[None]:
        """Within it the head gives lazy logits, which must be used before the pass ends.

        `most_labels` bounds the tokens that the loss counts, so that it can leave out the others with no host wait.
        """
        self._is_fusing, self._most_labels = True, most_labels
        try:
            yield
        finally:
            self._is_fusing = False

    def _head(self, head: Any, split: VocabParallel, may_fuse: bool, input: Tensor) -> Tensor:
        if self._is_fusing and may_fuse:
            return lazy_logits(input, head.weight, head.bias, split, self._most_labels)
        return split.logits(input, head.weight, head.bias)


def _warn(plan: TensorPlan, tp: int) -> None:
    splits = plan.splits
    for table, cause in plan.whole_tables.items():
        log.warning("%s stays whole on each TP rank: %s.", table.name, cause)
    kinds = dict.fromkeys((re.sub(r"\b\d+\b", "*", path), reason) for path, reason in splits.replicated.items())
    if kinds:
        reasons = "; ".join(f"{path}, because {reason}" for path, reason in kinds)
        log.warning("tp=%d leaves some modules whole on every rank. The result is the same: %s.", tp, reasons)
    elif not splits.split:
        log.warning("tp=%d splits no attention or MLP module of this model. Name its layers in tp_plan.", tp)
