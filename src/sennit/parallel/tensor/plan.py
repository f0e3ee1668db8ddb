"""Which slice of each attention, dense MLP, embedding and head a rank holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from sennit.core.groups import Groups
from sennit.core.layout import divisors
from sennit.core.weights import Weight, skeleton_of
from sennit.errors import LayoutError, ModelError
from sennit.model.structure import find_experts, is_within, joined
from sennit.options import one_of
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.tensor.choice import SplitChooser
from sennit.parallel.tensor.pairing import Pairing, configured_plan, pair_by_plan, pair_by_structure, pair_by_user_plan
from sennit.parallel.tensor.proposals import Heads, propose
from sennit.parallel.tensor.split import ModuleSplit, Partition
from sennit.parallel.tensor.tables import find_tables
from sennit.parallel.tensor.vocabulary import VocabParallel
from sennit.probe.ghost import use_portable_attention
from sennit.probe.rule import Unfit
from sennit.probe.usage import tables_read_directly


@dataclass
class Splits:
    split: dict[Pairing, ModuleSplit] = field(default_factory=dict)
    replicated: dict[str, str] = field(default_factory=dict)
    """The attention and MLP modules that stay whole, by path, and why."""

    @cached_property
    def slices(self) -> dict[str, tuple[int, Partition]]:
        """The dimension and the cut of each parameter that a rank keeps a part of, by its name in the model."""
        return {joined(p.root, name): how for p, split in self.split.items() for name, how in split.slices.items()}

    @cached_property
    def partial(self) -> set[str]:
        """The whole parameters whose gradients are all-reduced over the TP ranks."""
        return {joined(pairing.root, name) for pairing, split in self.split.items() for name in split.partial}


class TensorPlan:
    def __init__(self, blueprint: Blueprint, tp: int, user_plan: Mapping[str, str] | None, trials: bool = True) -> None:
        """Without `trials` it takes what would come out if they all passed, which is quick even for a large model."""
        skeleton = blueprint.skeleton
        self.splits = plan_splits(skeleton, tp, user_plan) if trials else _first_proposals(skeleton, tp)
        tables = find_tables(blueprint, tp)
        self.whole_tables = tables_read_directly(skeleton, tables) if trials else {}
        self.tables = [weights for weights in tables if weights[0] not in self.whole_tables]

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        group = groups.along("tp")
        by_vocabulary = {weight.name for table in self.tables for weight in table}
        # Experts are shared out over the same ranks in another way.
        for weight in (weight for weight in weights if not weight.is_expert):
            if weight.name in by_vocabulary:
                weight.narrow(0, VocabParallel(weight.shape[0], group).vocab_shard.held)
            elif name := next((name for name in weight.names if name in self.splits.slices), None):
                dim, partition = self.splits.slices[name]
                weight.narrow(dim, *partition.runs(group.index, group.size))
            else:
                weight.replicate_over(group, summed=not self.splits.partial.isdisjoint(weight.names))


def _first_proposals(model: nn.Module, tp: int) -> Splits:
    pairings = find_pairings(model) if tp > 1 else []
    _check_heads(model, pairings, tp)
    return Splits({pairing: split for pairing in pairings if (split := next(propose(model, pairing, tp), None))})


def plan_splits(model: nn.Module, tp: int, user_plan: Mapping[str, str] | None) -> Splits:
    """Needs no ranks and no weights, and leaves the model as it is."""
    splits = Splits()
    if tp == 1:
        return splits
    skeleton = skeleton_of(model)
    use_portable_attention(skeleton)
    pairings = find_pairings(skeleton) if user_plan is None else pair_by_user_plan(skeleton, user_plan)
    with torch.random.fork_rng(devices=[]):
        chooser = SplitChooser(skeleton, pairings, tp, is_users_plan=user_plan is not None)
        _check_heads(skeleton, [pairing for pairing in pairings if pairing.root in chooser.calls], tp)
        for pairing in pairings:
            try:
                splits.split[pairing] = chooser.choose(pairing)
            except Unfit as reason:
                if user_plan is not None:
                    raise ModelError(
                        f"tp_plan cannot split {', '.join(pairing.linears)} with tp={tp}: {reason}. "
                        "Correct the plan, or leave these layers out of it."
                    ) from reason
                splits.replicated[pairing.entry] = str(reason)
    if user_plan is None:
        splits.replicated |= dict.fromkeys(_unpaired(skeleton, pairings), "it has no plain linear layers to pair")
    return splits


def find_pairings(model: nn.Module) -> list[Pairing]:
    # TP never cuts an expert.
    taken = {joined(path, name) for path, e in find_experts(model).items() for name, _ in e.named_modules()}
    pairings = []
    for pairing in (*pair_by_plan(model, configured_plan(model)), *pair_by_structure(model)):
        if taken.isdisjoint(pairing.linears):
            pairings.append(pairing)
            taken.update(pairing.linears)
    return pairings


def _unpaired(model: nn.Module, pairings: list[Pairing]) -> list[str]:
    covered = [path for pairing in pairings for path in pairing.linears] + list(find_experts(model))
    return [
        path
        for path, module in model.named_modules()
        if re.search("(Attention|MLP|Mixer|DeltaNet)$", type(module).__name__) and list(module.parameters())
        if not any(is_within(other, path) or is_within(path, other) for other in covered)
    ]


def _check_heads(model: nn.Module, pairings: list[Pairing], tp: int) -> None:
    found = {pairing.entry: heads for pairing in pairings if (heads := Heads.of(model, pairing))}
    for path, heads in found.items():
        if not heads.fit(tp):
            fitting = [degree for degree in divisors(heads.query) if all(each.fit(degree) for each in found.values())]
            raise LayoutError(
                f"tp={tp} does not fit the {heads.query} heads and {heads.key_value} key-value heads of {path}: "
                f"it must divide the first, and divide or be a multiple of the second. Use tp={one_of(fitting)}."
            )
