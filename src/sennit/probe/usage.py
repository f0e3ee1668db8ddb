"""Watches a ghost run, to see how a model uses its modules and weights.

Code that reads a split weight from outside its own module would take a part for the whole. A trial of that module
alone cannot see such a read.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sennit.core.randomness import seeded
from sennit.core.weights import Weight
from sennit.core.world import HOST
from sennit.model import traits
from sennit.model.patches import Patch, wrap_forward
from sennit.probe.ghost import ParameterReads, SkipMatmuls, example_inputs, ghost_of
from sennit.probe.rule import Unfit, attempt, trial
from sennit.probe.splits import Call


class ModuleUsage:
    """What one run shows of the modules at `roots`, which may come to be split."""

    def __init__(self, skeleton: nn.Module, roots: Collection[str]) -> None:
        self.calls: dict[str, Call] = {}
        """The first arguments that each root was called with."""
        self._users: dict[str, list[set[str]]] = defaultdict(list)
        """By a module's path: for each of its runs and each read of its weights, the roots that were running then."""
        self._running: set[str] = set()
        self._ghost = ghost_of(skeleton, HOST).eval()
        self._owners = {id(tensor): name.rpartition(".")[0] for name, tensor in self._ghost.named_parameters()}
        for root in roots:
            module = self._ghost.get_submodule(root)
            module.register_forward_pre_hook(partial(self._enter, root), with_kwargs=True)
            module.register_forward_hook(lambda *_, root=root: self._running.discard(root))
        for path, module in self._ghost.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._note_use(path))

    @trial
    def watch(self, inputs: Mapping[str, Any]) -> None:
        """Only a run that gets to its end has shown every use."""
        self._running.clear()
        reads = ParameterReads(lambda parameter, _: self._note_use(self._owners.get(id(parameter), "")))
        with torch.no_grad(), SkipMatmuls(), reads:
            self._ghost(**inputs)

    def is_used_outside(self, path: str, root: str) -> bool:
        return any(root not in running for running in self._users[path])

    def _enter(self, root: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.add(root)
        self.calls.setdefault(root, (args, dict(kwargs)))

    def _note_use(self, path: str) -> None:
        self._users[path].append(set(self._running))


def tables_read_directly(skeleton: nn.Module, tables: list[list[Weight]]) -> dict[Weight, str]:
    """The embeddings and heads that must stay whole, and why. Each of `tables` is a weight, then its biases."""
    if not tables:
        return {}
    read = _find_direct_reads(skeleton, tables)
    if not read:
        return {table: "the model does not run on token ids alone, to show its uses" for table, *_ in tables}
    return {table: "the model reads it directly" for table, *_ in tables if table in read.evidence}


@trial
def _find_direct_reads(skeleton: nn.Module, tables: list[list[Weight]]) -> set[Weight]:
    ghost = ghost_of(skeleton, HOST)
    for stock in traits.inner_stock_models(ghost):
        stock.config._attn_implementation = "eager"
    table_of: dict[int, Weight] = {}  # By the id of the ghost's parameter.
    read_directly: set[Weight] = set()
    allowed: list[tuple[Weight, Callable[..., Any]]] = []

    @contextmanager
    def allowing(table: Weight, function: Callable[..., Any]) -> Iterator[None]:
        allowed[:] = [(table, function)]
        try:
            yield
        finally:
            allowed.clear()

    def note_read(parameter: nn.Parameter, function: Callable[..., Any]) -> None:
        table = table_of.get(id(parameter))
        if table and (table, function) not in allowed:
            read_directly.add(table)

    def run(inputs: dict[str, Any]) -> None:
        # Seeded, since every rank must reach the same verdict.
        with seeded(0, HOST), torch.no_grad(), SkipMatmuls(), ParameterReads(note_read):
            ghost(**inputs)

    for table, *biases in tables:
        for weight in (table, *biases):
            table_of[id(ghost.get_parameter(weight.name))] = table
        # The lookup or matmul in the table's own module is the one use that can be sharded.
        for module in {ghost.get_submodule(name.rpartition(".")[0]) for name in table.names}:
            function = F.embedding if isinstance(module, nn.Embedding) else F.linear
            wrap_forward(module, Patch.CALLER, allowing(table, function))

    inputs = example_inputs(ghost)
    without_loss = attempt(run, inputs)
    # A model's loss may read a table too. Its labels are for each token, or for each row.
    ids = next(iter(inputs.values()))
    with_loss = attempt(run, inputs | {"labels": ids}) or attempt(run, inputs | {"labels": ids[:, 0]})
    parameters = inspect.signature(ghost.forward).parameters.values()
    may_have_loss = any(each.name == "labels" or each.kind is each.VAR_KEYWORD for each in parameters)
    if not (with_loss or (without_loss and not may_have_loss)):
        raise Unfit("it does not run on token ids alone")
    return read_directly
