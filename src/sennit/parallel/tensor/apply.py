"""Gives the split modules, embeddings and heads their collectives."""

import logging
import re
from functools import partial
from typing import Any

from torch import Tensor, nn

from sennit.core.groups import Groups
from sennit.core.world import Group, World
from sennit.errors import ModelError
from sennit.model.patches import Patch, replace_forward
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.tensor.plan import TensorPlan
from sennit.parallel.tensor.tables import find_heads
from sennit.parallel.tensor.vocabulary import VocabParallel, split_lookups

log = logging.getLogger("sennit")


class TensorParallel:
    def __init__(self, plan: TensorPlan, blueprint: Blueprint, groups: Groups, world: World) -> None:
        group = groups.along("tp")
        if group.size > 1:
            decided = plan.splits.slices, plan.splits.partial
            if any(other != decided for other in world.gather_objects(decided)):
                raise ModelError(
                    "The ranks would split the model differently. Pass the same model and tp_plan on every rank."
                )
            if world.rank == 0:
                _warn(plan, group.size)
        self.heads = {head: VocabParallel(len(head.weight), Group()) for head in find_heads(blueprint.model)}
        """Every head, and the ranks that share out its vocabulary."""
        for table, *_ in plan.tables:
            split = VocabParallel(table.shape[0], group)
            for module, _ in table.slots:
                if isinstance(module, nn.Embedding):
                    split_lookups(module, split)
                else:
                    self.heads[module] = split
                    replace_forward(module, Patch.SHARDING, partial(_gathered_logits, module, split))
        for pairing, module_split in plan.splits.split.items():
            module_split.install(blueprint.model.get_submodule(pairing.root), group)


def _gathered_logits(head: Any, split: VocabParallel, input: Tensor) -> Tensor:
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
