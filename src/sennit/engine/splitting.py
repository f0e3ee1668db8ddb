"""Decides which attention and MLP modules are split over the tensor-parallel ranks, and splits them."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from sennit.engine.ghost import ParameterReads, example_inputs, ghost_of, skipping_products
from sennit.errors import LayoutError, ModelError
from sennit.hf.plans import configured_plan, use_portable_attention
from sennit.layout import divisors
from sennit.moe.sharded import find_experts
from sennit.options import one_of
from sennit.tensor.boundaries import MeshExchange
from sennit.tensor.plan import Pairing, is_within, pair_by_plan, pair_by_structure, pair_by_user_plan
from sennit.tensor.proposals import Heads, propose
from sennit.tensor.split import Cut, Split, joined, widths
from sennit.tensor.trial import Call, Mismatch, first_that_works
from sennit.weights import Weight, skeleton_of
from sennit.world import Group, World

log = logging.getLogger("sennit")


@dataclass
class Splits:
    split: dict[Pairing, Split] = field(default_factory=dict)
    replicated: dict[str, str] = field(default_factory=dict)
    """The attention and MLP modules that stay whole, by path, and why."""

    @property
    def slices(self) -> dict[str, tuple[int, Cut]]:
        """The dimension and the cut of each parameter that a rank keeps a part of, by its name in the model."""
        return {joined(p.root, name): how for p, split in self.split.items() for name, how in split.slices.items()}

    @property
    def partial(self) -> set[str]:
        """The whole parameters whose gradients are summed over the ranks."""
        return {joined(pairing.root, name) for pairing, split in self.split.items() for name in split.partial}


def plan_splits(model: nn.Module, tp: int, user_plan: Mapping[str, str] | None) -> Splits:
    """Needs no ranks and no weights, and leaves the model as it is."""
    splits = Splits()
    if tp == 1:
        return splits
    skeleton = skeleton_of(model)
    use_portable_attention(skeleton)
    pairings = find_pairings(skeleton) if user_plan is None else pair_by_user_plan(skeleton, user_plan)
    with torch.random.fork_rng(devices=[]):
        judge = _Judge(skeleton, pairings, tp, guesses_inputs=user_plan is not None)
        _check_heads(skeleton, [pairing for pairing in pairings if pairing.root in judge.calls], tp)
        for pairing in pairings:
            try:
                splits.split[pairing] = judge.decide(pairing)
            except Mismatch as reason:
                if user_plan is not None:
                    raise ModelError(
                        f"tp_plan cannot split {', '.join(pairing.linears)} with tp={tp}: {reason}. "
                        "Correct the plan, or leave these layers out of it."
                    ) from reason
                splits.replicated[pairing.entry] = str(reason)
    if user_plan is None:
        splits.replicated |= dict.fromkeys(_unpaired(skeleton, pairings), "it has no plain linear layers to pair")
    return splits


def first_proposals(model: nn.Module, pairings: list[Pairing], tp: int) -> dict[Pairing, Split]:
    """What `plan_splits` gives if every trial passes, and refuses what it refuses. It runs nothing."""
    _check_heads(model, pairings, tp)
    return {pairing: split for pairing in pairings if (split := next(propose(model, pairing, tp), None))}


def apply_splits(splits: Splits, model: nn.Module, weights: list[Weight], group: Group, world: World) -> None:
    """Narrows the split weights, and notes the others as copies. Comes before any storage is allocated."""
    if group.size == 1:
        return
    slices, summed = splits.slices, splits.partial
    if any(other != (slices, summed) for other in world.gather_objects((slices, summed))):
        raise ModelError("The ranks would split the model differently. Pass the same model and tp_plan on every rank.")
    if world.rank == 0:
        _warn(splits, group.size)
    for weight in weights:
        if name := next((name for name in weight.names if name in slices), None):
            dim, cut = slices[name]
            weight.narrow(dim, *cut.runs(group.index, group.size))
        else:
            weight.is_copied_over(group, summed=not summed.isdisjoint(weight.names))
    exchange = MeshExchange(group, world.device)
    for pairing, split in splits.split.items():
        split.install(model.get_submodule(pairing.root), exchange)


def _warn(splits: Splits, tp: int) -> None:
    kinds = dict.fromkeys((re.sub(r"\b\d+\b", "*", path), reason) for path, reason in splits.replicated.items())
    if kinds:
        reasons = "; ".join(f"{path}, because {reason}" for path, reason in kinds)
        log.warning("tp=%d leaves some modules whole on every rank. The result is the same: %s.", tp, reasons)
    elif not splits.split:
        log.warning("tp=%d splits no attention or MLP module of this model. Name its layers in tp_plan.", tp)


def find_pairings(model: nn.Module) -> list[Pairing]:
    # TP never cuts an expert.
    inside = {joined(path, name) for path, e in find_experts(model).items() for name, _ in e.named_modules()}
    pairings, taken = [], inside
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


class _Judge:
    """Tries one module of each kind, on the inputs that the model gives it."""

    def __init__(self, skeleton: nn.Module, pairings: list[Pairing], tp: int, guesses_inputs: bool) -> None:
        self._model, self._tp, self._pairings = skeleton, tp, pairings
        self._experts = list(find_experts(skeleton))
        self._verdicts: dict[str, Split | Mismatch] = {}
        owners = Counter(id(tensor) for module in skeleton.modules() for tensor in module._parameters.values())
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
            with torch.no_grad(), skipping_products(), ParameterReads(note_read):
                ghost(**example_inputs(ghost))
        except Exception as error:
            # The inputs are a guess, which a model may reject in any way. What it did not reach then stays whole.
            self._unreached += f" ({error!r})"

    def decide(self, pairing: Pairing) -> Split:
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
    return [*plain, len(module._forward_pre_hooks), len(module._forward_hooks)]
