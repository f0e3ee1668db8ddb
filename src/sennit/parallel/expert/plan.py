"""Which experts each rank holds."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sennit.core.groups import Groups
from sennit.core.layout import even_share
from sennit.core.weights import Holding, Weight, weights_in
from sennit.core.world import Group
from sennit.errors import ModelError
from sennit.model.structure import find_experts, joined
from sennit.moe.experts import ExpertList
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.expert.stacks import Stacked
from sennit.probe.experts import kernel_matches_forward


class ExpertPlan:
    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        model = blueprint.model
        weights = blueprint.weights
        self.layers: dict[str, Any] = find_experts(model)
        if options.ep > 1 and not self.layers:
            raise ModelError(
                f"ep={options.ep}, but {type(model).__name__} has no stacked experts or MoE layers. Use ep=1."
            )
        self.own_degrees = {path: getattr(module, "ranks", None) for path, module in self.layers.items()}
        """A list that was built with only one rank's experts, as DeepSpeed's layer is, has a degree of its own."""
        self._layer_of: dict[str, str] = {}
        self._expert_of: dict[str, int] = {}
        """By a weight's name: its layer's path and, if that is a list of modules, its expert."""
        self._common: set[str] = set()
        for path, module in self.layers.items():
            if not isinstance(module, ExpertList):
                stacked = Stacked(module)
                _require_kernel_matches(module, path)
                self._layer_of |= {joined(path, name): path for name in stacked.names}
                self._common |= {joined(path, name) for name in stacked.common}
                continue
            if options.rebalance_every and (module.ranks or options.ep) > 1:
                raise ModelError(
                    f"rebalance_every moves only stacked experts, and {path} is a list of modules. Leave the option "
                    "out, or use sennit.moe.MoE with its own experts."
                )
            self._layer_of |= {weight.name: path for weight in weights_in(module, weights)}
            self._expert_of |= {w.name: at for at, expert in enumerate(module) for w in weights_in(expert, weights)}
        if max(options.tp, options.ep, *(degree or 1 for degree in self.own_degrees.values())) > 1:
            require_separate_experts(model)

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """At first each rank gets an even run of a layer's experts, as `Placement.even` says."""
        for weight in (weight for weight in weights if weight.name in self._common and weight.held):
            # Each rank of the stage uses it on other tokens. It stays whole, since a block's FSDP unit cannot reach
            # into that of its experts.
            for group in (groups.along("tp"), weight.replicas):
                weight.replicate_over(group, summed=True)
            weight.replicas = Group()
        for weight in (weight for weight in weights if weight.name in self._layer_of):
            path = self._layer_of[weight.name]
            module = self.layers[path]
            group = groups.along("ep", self.own_degrees[path])
            weight.is_expert = True
            weight.replicas = groups.along("replica", self.own_degrees[path])
            if not isinstance(module, ExpertList):
                weight.narrow(0, even_share(weight.shape[0], group.size, group.index))
            elif not module.ranks and group.size > 1:
                mine = even_share(len(module), group.size, group.index)
                if self._expert_of.get(weight.name) not in mine:
                    weight.holding = Holding.ABSENT


def _require_kernel_matches(module: nn.Module, path: str) -> None:
    if type(module).__module__.startswith(("transformers.", "sennit.")) and "forward" not in vars(module):
        return
    verdict = kernel_matches_forward(module, Stacked)
    advice = "Put the difference in _apply_gate, or use sennit.moe.MoE with your own expert module."
    if verdict.crashed:
        verdict.require(f"The forward of {path} cannot be compared with the expert kernel", advice)
    if not verdict:
        raise ModelError(
            f"The forward of {path} does more than its flags describe, so the expert kernel would give another "
            f"result. {advice}"
        )


def require_separate_experts(model: nn.Module) -> None:
    """Experts that ranks share out see other tokens than the rest of the model, and than each other."""
    found = find_experts(model)
    modules = model.named_modules(remove_duplicate=False)
    layers = {f"{path}.": module for path, module in modules if module in found.values()}
    for path in found:
        if path.startswith(tuple(layers)):
            raise ModelError(f"{path} is inside another expert, so ranks cannot share it out. Use ep=1 and tp=1.")
    seen: dict[nn.Parameter, tuple[str, object]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = [(layers[path], name.removeprefix(path).split(".")[0]) for path in layers if name.startswith(path)]
        first_name, first_owner = seen.setdefault(parameter, (name, owner))
        if owner != first_owner:
            raise ModelError(
                f"{first_name} and {name} are one parameter, and an expert that ranks share out must own its "
                "weights. Give each a copy, or use ep=1 and tp=1."
            )
