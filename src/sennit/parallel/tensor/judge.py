"""Decides whether one module can be split: by a trial of it alone, and by how the whole model uses it."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import forward_hooks, tree_flatten
from sennit.core.weights import own_parameters
from sennit.model.ghost import ParameterReads, SkipProducts, example_inputs, ghost_of
from sennit.model.linear import widths
from sennit.model.structure import find_experts, is_within, joined
from sennit.parallel.tensor.pairing import Pairing
from sennit.parallel.tensor.proposals import propose
from sennit.parallel.tensor.split import ModuleSplit
from sennit.parallel.tensor.trial import Call, Mismatch, first_that_works


class Judge:
    """Tries one module of each kind, on the inputs that the model gives it."""

    def __init__(self, skeleton: nn.Module, pairings: list[Pairing], tp: int, guesses_inputs: bool) -> None:
        self._model, self._tp, self._pairings = skeleton, tp, pairings
        self._experts = list(find_experts(skeleton))
        self._verdicts: dict[str, ModuleSplit | Mismatch] = {}
        owners = Counter(id(tensor) for module in skeleton.modules() for tensor in own_parameters(module).values())
        self._tied = {
            name for name, tensor in skeleton.named_parameters(remove_duplicate=False) if owners[id(tensor)] > 1
        }
        self.calls: dict[str, Call] = {}
        self._callers: dict[str, list[set[str]]] = defaultdict(list)
        """For each run of a module and each read of its weights, the roots that were running then."""
        self._unreached = "a sample batch does not reach it"
        self._watch_a_run()
        for pairing in pairings if guesses_inputs else ():
            width, _ = widths(skeleton.get_submodule(pairing.columns[0]))
            self.calls.setdefault(pairing.root, ((torch.zeros(2, 4, width),), {}))

    def _watch_a_run(self) -> None:
        ghost, running = ghost_of(self._model, torch.device("cpu")).eval(), set[str]()

        def begin(root: str, _: nn.Module, args: Any, kwargs: Any) -> None:
            running.add(root)
            self.calls.setdefault(root, (args, dict(kwargs)))

        owners = {id(tensor): name.rpartition(".")[0] for name, tensor in ghost.named_parameters()}

        def note_read(parameter: nn.Parameter, _: Any) -> None:
            self._callers[owners.get(id(parameter), "")].append(set(running))

        for root in {pairing.root for pairing in self._pairings}:
            module = ghost.get_submodule(root)
            module.register_forward_pre_hook(partial(begin, root), with_kwargs=True)
            module.register_forward_hook(lambda *_, root=root: running.discard(root))
        for path, module in ghost.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._callers[path].append(set(running)))
        try:
            with torch.no_grad(), SkipProducts(), ParameterReads(note_read):
                ghost(**example_inputs(ghost))
        except Exception as error:
            # The inputs are a guess, which a model may reject in any way. What it did not reach then stays whole.
            self._unreached += f" ({error!r})"

    def decide(self, pairing: Pairing) -> ModuleSplit:
        root = pairing.root
        if root not in self.calls:
            raise Mismatch(self._unreached)
        if any(is_within(path, root) for path in self._experts):
            raise Mismatch("its layers have no module of their own, apart from the experts")
        key = self._signature(pairing)
        if key not in self._verdicts:
            try:
                proposals = propose(self._model, pairing, self._tp)
                module = self._model.get_submodule(root)
                self._verdicts[key] = first_that_works(module, self.calls[root], proposals, self._tp)
            except Mismatch as reason:
                self._verdicts[key] = reason
        if isinstance(split := self._verdicts[key], Mismatch):
            raise split
        # What a trial of the module alone cannot see.
        others = {path for other in self._pairings if other != pairing for path in other.linears}
        for name in (joined(root, name) for name in (*split.slices, *sorted(split.partial))):
            owner = name.rpartition(".")[0]
            if name in self._tied or any(root not in running for running in self._callers[owner]):
                raise Mismatch("its weights are also used elsewhere")
            if owner in others:
                raise Mismatch("other layers that can be split lie between its own")
        return split

    def _signature(self, pairing: Pairing) -> str:
        root = self._model.get_submodule(pairing.root)
        modules = [(type(module), _settings_of(module)) for module in root.modules()]
        leaves, structure = tree_flatten(self.calls[pairing.root])
        inputs = [leaf.shape if isinstance(leaf, torch.Tensor) else type(leaf) for leaf in leaves]
        shapes = [(name, parameter.shape) for name, parameter in root.named_parameters()]
        return repr((modules, shapes, inputs, structure, [pairing.inside(path) for path in pairing.linears]))


def _settings_of(module: nn.Module) -> list[Any]:
    """What may make a module compute something other than another of its type does."""
    attributes = [(name, value) for name, value in vars(module).items() if name != "layer_idx"]
    plain = [pair for pair in attributes if isinstance(pair[1], int | str | tuple | list | None) or callable(pair[1])]
    return [*plain, *map(len, forward_hooks(module))]
