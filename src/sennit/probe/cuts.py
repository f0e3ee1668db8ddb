"""Finds which of a model's tensors have an entry for each expert, by building the model with fewer and comparing.

No tensor is known by its name. Stacks, their biases, router weights and biases, selection biases and per-expert scales
all show up in the same way: one of their dimensions follows the number of experts in the config.
"""

import copy
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from sennit.model.structure import count_experts, find_experts
from sennit.probe.rule import Unfit
from sennit.probe.shrink import EXPERTS, GROUPS


class Cut(NamedTuple):
    layer: int
    """The place, among the model's MoE layers, of the one whose experts this tensor follows."""
    dim: int


def with_experts(values: Mapping[str, Any], config: Any, experts: int, keep: int) -> dict[str, Any]:
    """A copy of `values`, which are `config` as its file has it, with `keep` in each layer in place of `experts`."""
    changed = copy.deepcopy(dict(values))
    text = changed.get("text_config") or changed
    # A file may leave a default out, or use an older name for the key.
    if not any(map(EXPERTS.search, text)):
        text |= {key: value for key, value in config.get_text_config().to_dict().items() if EXPERTS.search(key)}
    for level in (changed, text):
        for key in filter(EXPERTS.search, level):
            if isinstance(level[key], list):
                level[key] = [keep if count == experts else count for count in level[key]]
            elif level[key] == experts:
                level[key] = keep
    return changed


def find_groups(config: Any) -> tuple[int, int]:
    """What the config says: the routers' groups of experts, and how many of them a token may use."""
    values = config.get_text_config().to_dict()
    groups = next((value for key, value in values.items() if GROUPS.search(key) and value), 1)
    return groups, min(groups, values.get("topk_group") or groups)


def experts_in_each_layer(model: nn.Module) -> int:
    counts = sorted({count_experts(layer) for layer in find_experts(model).values()})
    if not counts:
        raise Unfit("it has no MoE layer with transformers' experts interface")
    if len(counts) > 1:
        raise Unfit(f"its layers have different numbers of experts, {counts}")
    return counts[0]


def find_cuts(model: nn.Module, smaller: nn.Module, keep: int) -> dict[str, Cut]:
    """By the tensor's name. `smaller` has been built from the config for `keep` experts."""
    experts = experts_in_each_layer(model)
    layers = list(find_experts(model))
    before = model.state_dict()
    after = smaller.state_dict()
    if before.keys() != after.keys():
        raise Unfit(f"with fewer experts it has other tensors, such as {min(before.keys() ^ after.keys())}")
    if experts_in_each_layer(smaller) != keep:
        raise Unfit("no known key of its config sets the number of experts")
    cuts = {}
    for name, tensor in before.items():
        lengths = list(zip(tensor.shape, after[name].shape, strict=True))
        changed = [(old, new) for old, new in lengths if old != new]
        if changed and changed != [(experts, keep)]:
            raise Unfit(f"{name} has the shape {list(tensor.shape)}, which is not one entry for each expert")
        if changed:
            # A router lies beside its experts, so the two share more of their paths than with any other layer's.
            shared = [len(os.path.commonprefix([name, path])) for path in layers]
            cuts[name] = Cut(shared.index(max(shared)), lengths.index((experts, keep)))
    return cuts
