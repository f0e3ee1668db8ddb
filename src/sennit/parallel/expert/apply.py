"""Gives each MoE layer its dispatch and combine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from sennit.core.groups import Groups
from sennit.core.region import Region
from sennit.core.weights import Holding, Weight, weights_in
from sennit.core.world import Group
from sennit.kernels.dispatch.operation import Dispatch
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.table import KernelTable
from sennit.model.dense_experts import has_row_for_each_choice
from sennit.model.lora.layers import factor_names
from sennit.model.structure import joined
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.expert.layer import ShardedExperts, ShardedList, ShardedStacks
from sennit.parallel.expert.plan import ExpertPlan


class ExpertParallel:
    def __init__(
        self, plan: ExpertPlan, blueprint: Blueprint, groups: Groups, kernels: KernelTable, device: torch.device
    ) -> None:
        """Also adds to the blueprint's weights the records of experts that this rank's model was built without."""
        weights = blueprint.weights
        self.layers: list[ShardedExperts] = []
        self.units: list[tuple[nn.Module, Group]] = []
        """Each layer, and the ranks that hold the same experts of it."""
        self.built_here: set[Weight] = set()
        """Experts that the model built on this rank alone, as DeepSpeed's layer does. Rank 0 has no values for them."""
        self.main_grads: list[MainGrad] = []
        self.stacks: dict[ShardedStacks, dict[str, Weight]] = {}
        """For each layer of stacked experts, the weights that have a row for each expert, by their names in it."""
        by_name = {name: weight for weight in weights for name in weight.names}
        for path, module in plan.layers.items():
            group, replicas = (groups.along(axis, plan.own_degrees[path]) for axis in ("ep", "replica"))
            layer = ShardedExperts.take_over(module, group, groups.along("tp"), device)
            self.layers.append(layer)
            self.units.append((module, replicas))
            if isinstance(layer, ShardedStacks):
                self.stacks[layer] = {name: by_name[joined(path, name)] for name in layer.stacked.names}
                k = _choices_of(blueprint.model, path)
                operation = layer.stacked.join_table(kernels, self.stacks[layer], blueprint.dtype, group.size, k)
                if group.size > 1:
                    layer.dispatch_kernel = kernels.kernel_for(
                        Dispatch(operation.dtype, operation.hidden, k, group.size)
                    )
            elif module.ranks:
                self._name_all_experts(layer, path, weights)

    @contextmanager
    def only_for(self, is_needed: Tensor | None) -> Iterator[None]:
        """Within it, only these of a pass's tokens go to experts."""
        for layer in self.layers:
            layer.is_needed = is_needed
        try:
            yield
        finally:
            for layer in self.layers:
                layer.is_needed = None

    def attach_main_grad(self, weight: Weight) -> MainGrad | None:
        """Gives an untied stack of experts a main gradient: an fp32 buffer that the kernel accumulates into."""
        for layer, stacks in self.stacks.items() if weight.is_expert and len(weight.slots) == 1 else ():
            for name in (name for name in layer.stacked.kernel_names if stacks[name] is weight):
                if weight.fake_quant and factor_names(name)[0] in stacks:
                    return None  # The merged factors get their gradients from this one, through autograd.
                self.main_grads.append(
                    layer.stacked.main_grads.setdefault(name, MainGrad(weight.master, torch.float32))
                )
                return self.main_grads[-1]
        return None

    def _name_all_experts(self, layer: ShardedList, path: str, weights: list[Weight]) -> None:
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
        weights[first:] = [*everyone, *(weight for weight in weights[first:] if weight not in everyone)]


def _choices_of(model: nn.Module, path: str) -> int:
    """The experts that a token goes to, as the modules beside these experts say. It only sizes the kernels' trials."""
    if has_row_for_each_choice(model.get_submodule(path)):
        return 1
    beside = model.get_submodule(path.rpartition(".")[0]).modules()
    found = (vars(module).get(name) for module in beside for name in ("top_k", "k", "num_experts_per_tok"))
    return next((value for value in found if isinstance(value, int)), 2)


def _held_elsewhere(like: Weight) -> Weight:
    return replace(like, slots=[], holding=Holding.ABSENT, region=Region.whole(like.shape), gathered_shape=None)
