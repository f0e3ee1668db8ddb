"""Finds out what each block of a model depends on, by following tensors through one run of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from sennit.core.torch_private import (
    TorchDispatchMode,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
    writes_its_input,
)
from sennit.errors import ModelError
from sennit.model.block_calls import BlockCalls

END = "the model's output"


class Output(NamedTuple):
    """A tensor that a block returned."""

    block: str
    place: int


class Inside(NamedTuple):
    """A tensor that a block made, and handed on without returning it."""

    block: str


Dependency = str | Output | Inside
"""A string is a parameter's name."""


@dataclass
class Flow:
    outputs: dict[str, Any] = field(default_factory=dict)
    """What each block returned, as meta tensors, in the order of the calls."""
    uses: dict[str, set[Dependency]] = field(default_factory=dict)
    """What each block, and `END`, depends on other than through an earlier block's output."""

    def hidden_links(self) -> list[tuple[str, str]]:
        """Pairs of blocks of which the first hands the second a tensor without returning it, as through a dict."""
        uses = ((source, user) for user, sources in self.uses.items() for source in sources)
        return sorted((made.block, user) for made, user in uses if isinstance(made, Inside) and made.block != user)


def trace(model: nn.Module, blocks: BlockCalls, inputs: Mapping[str, Any]) -> Flow:
    tracer = _Tracer(model)
    with tracer, blocks.handled_by(tracer.run_block):
        output = model(**inputs)
    tracer.flow.uses[END] = tracer.sources_of([output, getattr(output, "__dict__", None)]) | tracer.decisions
    return tracer.flow


def without_values(output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(tensor.shape, device="meta"), output)


def _memory(values: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(leaf.untyped_storage()) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


class _Tracer(TorchDispatchMode):
    """Sources belong to memory, not to tensors, so that a write through one view shows in the others."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.flow = Flow()
        self.decisions: set[Dependency] = set()
        """Sources of numbers that went to Python between blocks. Anything later may depend on them."""
        self._sources: dict[StorageWeakRef, set[Dependency]] = {
            memory: {name} for name, parameter in model.named_parameters() for memory in _memory(parameter)
        }
        self._block: str | None = None

    def sources_of(self, values: Any) -> set[Dependency]:
        return set().union(*(self._sources.get(memory, ()) for memory in _memory(values)))

    def run_block(self, path: str, run: Callable[[], Any], arguments: Any) -> Any:
        if path in self.flow.uses:
            raise ModelError(f"{path} runs more than once in a pass, so no stage can be done with it. Use pp=1.")
        self.flow.uses[path] = self.sources_of(arguments) | self.decisions
        self._block = path
        leaves, structure = tree_flatten(tree_map_only(torch.Tensor, torch.clone, run()))
        self._block = None
        for place, leaf in enumerate(leaves):
            self._sources |= {memory: {Output(path, place)} for memory in _memory(leaf)}
        output = tree_unflatten(leaves, structure)
        self.flow.outputs[path] = without_values(output)
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        reads_only_shape = name.endswith("_like") or name.startswith("new_")
        sources = set() if reads_only_shape else self.sources_of((args, kwargs))
        if self._block is not None:
            self.flow.uses[self._block] |= sources
            sources = {Inside(self._block)}
        elif isinstance(result, bool | int | float):
            self.decisions |= sources
        written = _memory(result) if writes_its_input(func) else _memory(result) - _memory((args, kwargs))
        for memory in written:
            self._sources[memory] = self._sources.get(memory, set()) | sources
        return result
