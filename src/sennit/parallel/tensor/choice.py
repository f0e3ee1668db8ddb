"""Decides whether one module can be split: by a trial of it alone, and by how the whole model uses it."""

import logging
from collections import Counter
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import forward_hooks, tree_flatten
from sennit.core.weights import own_parameters
from sennit.model.linear import widths
from sennit.model.structure import find_experts, is_within, joined
from sennit.parallel.tensor.pairing import Pairing
from sennit.parallel.tensor.proposals import propose
from sennit.parallel.tensor.split import ModuleSplit
from sennit.probe.ghost import example_inputs
from sennit.probe.rule import Unfit, Verdict
from sennit.probe.splits import first_split_that_works
from sennit.probe.usage import ModuleUsage

log = logging.getLogger("sennit")


class SplitChooser:
    """Tries one module of each kind, on the inputs that the model gives it."""

    def __init__(self, skeleton: nn.Module, pairings: list[Pairing], tp: int, is_users_plan: bool) -> None:
        self._model = skeleton
        self._tp = tp
        self._pairings = pairings
        self._experts = list(find_experts(skeleton))
        self._verdicts: dict[str, Verdict[ModuleSplit]] = {}
        self._tied = _tied_names(skeleton)
        self._usage = ModuleUsage(skeleton, {pairing.root for pairing in pairings})
        self.calls = self._usage.calls
        self._unreached = "a sample batch does not reach it"
        run = self._usage.watch(example_inputs(skeleton))
        if is_users_plan:
            # The user has asked for these splits, and each is still tried by itself. But no run has shown their uses.
            if not run:
                log.warning(
                    "tp_plan is followed, but a sample batch does not get through the model (%r). So nothing has "
                    "checked that only their own modules read the split weights.",
                    run.error,
                )
            for pairing in pairings:
                width, _ = widths(skeleton.get_submodule(pairing.columns[0]))
                self.calls.setdefault(pairing.root, ((torch.zeros(2, 4, width),), {}))
        elif not run:
            self.calls.clear()
            self._unreached = f"a sample batch does not get through the model ({run.error!r})"

    def choose(self, pairing: Pairing) -> ModuleSplit:
        """Raises `Unfit` if the module has to stay whole."""
        root = pairing.root
        if root not in self.calls:
            raise Unfit(self._unreached)
        if any(is_within(path, root) for path in self._experts):
            raise Unfit("its layers have no module of their own, apart from the experts")
        key = self._signature(pairing)
        if key not in self._verdicts:
            proposals = propose(self._model, pairing, self._tp)
            module = self._model.get_submodule(root)
            self._verdicts[key] = first_split_that_works(module, self.calls[root], proposals, self._tp)
        verdict = self._verdicts[key]
        if not verdict:
            raise Unfit(verdict.reason)
        # What a trial of the module alone cannot see.
        split = verdict.evidence
        others = {path for other in self._pairings if other != pairing for path in other.linears}
        for inner_name in (*split.slices, *sorted(split.partial)):
            name = joined(root, inner_name)
            owner = name.rpartition(".")[0]
            if name in self._tied or self._usage.is_used_outside(owner, root):
                raise Unfit("its weights are also used elsewhere")
            if owner in others:
                raise Unfit("other layers that can be split lie between its own")
        return split

    def _signature(self, pairing: Pairing) -> str:
        root = self._model.get_submodule(pairing.root)
        modules = [(type(module), _settings_of(module)) for module in root.modules()]
        leaves, structure = tree_flatten(self.calls[pairing.root])
        inputs = [leaf.shape if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves]
        shapes = [(name, parameter.shape) for name, parameter in root.named_parameters()]
        return repr((modules, shapes, inputs, structure, [pairing.inside(path) for path in pairing.linears]))


def _tied_names(model: nn.Module) -> set[str]:
    owners = Counter(id(tensor) for module in model.modules() for tensor in own_parameters(module).values())
    return {name for name, tensor in model.named_parameters(remove_duplicate=False) if owners[id(tensor)] > 1}


def _settings_of(module: nn.Module) -> list[Any]:
    """What may make a module compute something other than another of its type does."""
    attributes = [(name, value) for name, value in vars(module).items() if name != "layer_idx"]
    plain = [pair for pair in attributes if isinstance(pair[1], int | str | tuple | list | None) or callable(pair[1])]
    return [*plain, *map(len, forward_hooks(module))]
