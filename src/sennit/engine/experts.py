"""Shares each layer's experts out over the ranks."""

import itertools
from dataclasses import replace

import torch
from torch import nn

from sennit.errors import ModelError
from sennit.kernels.parts import GradientSink
from sennit.layout import Layout
from sennit.moe.experts import ExpertList
from sennit.moe.sharded import ShardedExperts, ShardedList, ShardedStacks, find_experts, require_separate_experts
from sennit.moe.stacks import require_faithful
from sennit.weights import Weight, weights_in
from sennit.world import Group, World
from sennit.zero.storage import Storage
from sennit.zero.stores import LocalStore


def expert_layouts(model: nn.Module, layout: Layout) -> dict[str, Layout]:
    """A list that was built with only one rank's experts has a degree of its own."""
    modules = find_experts(model)
    if layout.ep > 1 and not modules:
        raise ModelError(f"ep={layout.ep}, but {type(model).__name__} has no stacked experts or MoE layers. Use ep=1.")
    for path, module in modules.items():
        if not isinstance(module, ExpertList):
            require_faithful(module, path)
    degrees = {path: getattr(module, "ranks", None) or layout.ep for path, module in modules.items()}
    if max([layout.tp, *degrees.values()]) > 1:
        require_separate_experts(model)
    return {path: replace(layout, ep=ep) for path, ep in degrees.items()}


def require_movable(model: nn.Module, layouts: dict[str, Layout]) -> None:
    for path, layout in layouts.items():
        if layout.ep > 1 and isinstance(model.get_submodule(path), ExpertList):
            raise ModelError(
                f"rebalance_every moves only stacked experts, and {path} is a list of modules. Leave the option out, "
                "or use sennit.moe.MoE with its own experts."
            )


class Experts:
    def __init__(
        self, model: nn.Module, weights: list[Weight], layouts: dict[str, Layout], world: World, tensor: Group
    ) -> None:
        """Edits the records in `weights`, and adds those of experts that this rank's model was built without."""
        self.layers: list[ShardedExperts] = []
        self.units: list[tuple[nn.Module, Group]] = []
        """Each layer, and the ranks that hold the same experts of it."""
        self.weights: set[Weight] = set()
        self.built_here: set[Weight] = set()
        """Those whose first values no rank but their replicas has."""
        self.sinks: list[GradientSink] = []
        self.stacks: dict[ShardedExperts, list[Weight]] = {}
        """For each layer of stacked experts, the weights that have a row for each expert."""
        self._in_kernel: dict[Weight, tuple[ShardedStacks, str]] = {}
        groups = {
            layout: [world.split(layout.groups(axis)) for axis in ("ep", "replica")]
            for layout in dict.fromkeys(layouts.values())
        }
        by_name = {name: weight for weight in weights for name in weight.names}
        for path, layout in layouts.items():
            group, replicas = groups[layout]
            layer = ShardedExperts.take_over(model.get_submodule(path), group, tensor)
            if isinstance(layer, ShardedStacks):
                mine = self._cut_stacks(layer, [by_name[f"{path}.{name}".lstrip(".")] for name in layer.stacked.names])
            elif layer.module.ranks:
                mine = self._name_all_experts(layer, path, weights)
            else:
                mine = _leave_out_others(layer, weights_in(layer.module, weights))
            for weight in mine:
                weight.replicas = replicas
            self.weights.update(mine)
            self.layers.append(layer)
            self.units.append((layer.module, replicas))

    def attach_sinks(self, storage: Storage) -> None:
        for weight, (layer, name) in self._in_kernel.items():
            store = storage.stores.get(weight)
            if isinstance(store, LocalStore) and weight.trainable and len(weight.slots) == 1:
                store.sink = layer.stacked.sinks[name] = GradientSink(weight.master)
                self.sinks.append(store.sink)

    def _cut_stacks(self, layer: ShardedStacks, stacks: list[Weight]) -> list[Weight]:
        for weight, name in zip(stacks, layer.stacked.names, strict=True):
            weight.narrow(0, *layer.placement.runs(layer.group.index))
            if name in layer.stacked.kernel_names:
                self._in_kernel[weight] = layer, name
        self.stacks[layer] = stacks
        return stacks

    def _name_all_experts(self, layer: ShardedList, path: str, weights: list[Weight]) -> list[Weight]:
        """Every rank then has the same records, under the names that the layer would have in one process."""
        here = [weights_in(member, weights) for member in layer.members]
        self.built_here.update(*here)
        inner_names = [weight.name.removeprefix(f"{path}.0.") for weight in here[0]]
        everyone = []
        for expert in range(layer.placement.experts):
            absent = (_held_elsewhere(weight) for weight in here[0])
            records = here[layer.held.index(expert)] if expert in layer.held else absent
            for weight, name in zip(records, inner_names, strict=True):
                weight.names = [f"{path}.{expert}.{name}"]
                everyone.append(weight)
        first = weights.index(here[0][0]) if here[0] else 0
        local = set(itertools.chain(*here))
        weights[first:] = [*everyone, *(weight for weight in weights[first:] if weight not in local)]
        return everyone


def _held_elsewhere(weight: Weight) -> Weight:
    return Weight([], [], weight.shape, weight.dtype, weight.is_parameter, weight.trainable, weight.region, held=False)


def _leave_out_others(layer: ShardedList, weights: list[Weight]) -> list[Weight]:
    held = {weight for member in layer.members for weight in weights_in(member, weights)}
    for weight in (weight for weight in weights if weight not in held):
        weight.held = False
        nothing = torch.empty(0, dtype=weight.dtype)
        weight.install(nn.Parameter(nothing, requires_grad=False) if weight.is_parameter else nothing)
    return weights
