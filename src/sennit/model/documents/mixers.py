"""A mixer is a module that mixes tokens in another way than plain attention does: Mamba, a convolution, an indexer.

It runs unmodified, on one whole document at a time. So it starts afresh at each, and a rank has to gather the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.core.collectives import copy_to, gather_from
from sennit.core.torch_private import tree_flatten_with_path, tree_unflatten
from sennit.errors import ModelError
from sennit.kernels.branch_attention import Branches
from sennit.model.documents.attention import LazyMask
from sennit.model.documents.documents import Documents
from sennit.model.patches import Forward
from sennit.model.structure import find_block_lists, find_experts, joined
from sennit.model.towers import modules_in_towers

UNCHANGED = "unchanged"
DROPPED = "dropped"
"""Tensors that have no dimension of tokens: one that does not depend on them, and attention's map of scores."""
FORMULAS: dict[Any, Callable[[int, Tensor], Tensor]] = {
    "counts": lambda rows, numbers: numbers.expand(rows, -1),
    "distances": lambda _, numbers: numbers[:-1, None] - numbers[:-1],
}
"""What models make from a row's length alone, in place of a mask. `numbers` go from 0 up to that length."""


class Kind(NamedTuple):
    """What is the same for a module in a model and in its small twin."""

    parent: str
    """The parent's class."""
    attribute: str
    """The module's name in its parent, or nothing in a list."""
    name: str
    """Its own class."""


def find_parts(model: Any) -> Iterator[tuple[str, Kind, nn.Module]]:
    """The largest modules that could run as a mixer: those with no block, experts or table of tokens in them."""
    blocks = {block for blocks in find_block_lists(model) for block in blocks}
    fixed = {*blocks, *find_experts(model).values(), model.get_input_embeddings(), model.get_output_embeddings()}
    skipped = modules_in_towers(model) | (fixed - blocks)

    def visit(parent: nn.Module, owner: str, path: str) -> Iterator[tuple[str, Kind, nn.Module]]:
        for name, module in parent.named_children():
            kind = type(module).__name__.removeprefix("Adapted")  # A linear layer with LoRA is of a subclass.
            if module in skipped:
                continue
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                yield from visit(module, f"{owner}.{name}", joined(path, name))
            elif fixed.isdisjoint(module.modules()):
                yield joined(path, name), Kind(owner, "" if name.isdigit() else name, kind), module
            else:
                yield from visit(module, kind, joined(path, name))

    return visit(model, "", "")


@dataclass
class Mixer:
    """What a trial has shown of each tensor that goes in or comes out, by its place: its dimension of tokens."""

    name: str
    inputs: dict[Any, int | str] = field(default_factory=dict)
    outputs: dict[Any, int | str] = field(default_factory=dict)
    takes_mask: bool = False

    def run(self, documents: Documents, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Cuts every input into documents, calls `forward` on each, and joins this rank's tokens of the outputs."""
        if documents.tree:
            return self._run_tree(documents, documents.tree.branches, forward, args, kwargs)
        places, leaves, structure = _flatten((args, kwargs))
        dims = _look_up(self.inputs, places, leaves, self.name)
        groups = list(documents.pieces())
        by_leaf = []
        for leaf, dim in zip(leaves, dims, strict=True):
            by_leaf.append(_cut(_whole_rows(leaf, dim, documents), dim, groups))
        by_rows = []
        for pieces in groups:
            by_document = []
            for (_, columns), *makers in zip(pieces, *map(next, by_leaf), strict=True):
                first = max(columns.start, documents.held.start)
                stop = min(columns.stop, documents.held.stop)
                if first >= stop:
                    continue  # Other ranks have all of this document.
                its_args, its_kwargs = tree_unflatten([make() for make in makers], structure)
                places, outputs, output_structure = _flatten(forward(*its_args, **its_kwargs))
                dims = _look_up(self.outputs, places, outputs, self.name)
                own = zip(outputs, dims, strict=True)
                by_document.append([_narrow(each, dim, first - columns.start, stop - first) for each, dim in own])
            by_rows.append([_join(parts, dim, 0) for *parts, dim in zip(*by_document, dims, strict=True)])
        outputs = [_join(parts, dim, 1) for *parts, dim in zip(*by_rows, dims, strict=True)]
        return tree_unflatten(outputs, output_structure)

    def _run_tree(self, documents: Documents, branches: Branches, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Its state cannot be forked, so it runs on whole documents. The rest of the block still shares."""
        places, leaves, structure = _flatten((args, kwargs))
        for number, dim in enumerate(_look_up(self.inputs, places, leaves, self.name)):
            if isinstance(dim, int):
                leaves[number] = branches.to_documents(_whole_rows(leaves[number], dim, documents), dim)
        lengths = branches.lengths()
        output = self.run(Documents([lengths], sum(lengths)), forward, *tree_unflatten(leaves, structure))
        places, leaves, structure = _flatten(output)
        held = documents.held
        for number, dim in enumerate(_look_up(self.outputs, places, leaves, self.name)):
            if isinstance(dim, int):
                leaves[number] = branches.from_documents(leaves[number], dim).narrow(dim, held.start, len(held))
        return tree_unflatten(leaves, structure)


def learn(values: Any, length: int, is_output: bool = False) -> dict[Any, int | str]:
    """From a run on one row, of a length that no other dimension has."""
    found: dict[Any, int | str] = {}
    for place, leaf in zip(*_flatten(values)[:2], strict=True):
        if not isinstance(leaf, Tensor):
            continue
        if names := [name for name, make in FORMULAS.items() if torch.equal(leaf, make(1, torch.arange(length + 1)))]:
            found[place] = names[0]
        elif is_output and leaf.ndim == 4 and leaf.shape[3] >= leaf.shape[2] == length and leaf.is_floating_point():
            found[place] = DROPPED
        else:
            found[place] = leaf.shape.index(length) if length in leaf.shape else UNCHANGED
    return found


def _flatten(values: Any) -> tuple[list[Any], list[Any], Any]:
    pairs, structure = tree_flatten_with_path(values)
    return [place for place, _ in pairs], [leaf for _, leaf in pairs], structure


def _look_up(known: dict[Any, int | str], places: list[Any], leaves: list[Any], name: str) -> list[int | str]:
    for place, leaf in zip(places, leaves, strict=True):
        # A model hands the batch's own keywords on to all its modules.
        if isinstance(leaf, Tensor) and place not in known and leaf.is_floating_point():
            raise ModelError(f"{name} has a tensor that its trial did not have, at {place[-1]}. Use cp=1, unpacked.")
    pairs = zip(places, leaves, strict=True)
    return [known.get(place, UNCHANGED) if isinstance(leaf, Tensor) else UNCHANGED for place, leaf in pairs]


def _whole_rows(leaf: Any, dim: int | str, documents: Documents) -> Any:
    peers = documents.peers
    if peers.size == 1 or not isinstance(dim, int):
        return leaf
    # Each rank keeps only its own tokens of the result, so the gradients of the whole rows add up.
    return copy_to(peers, gather_from(peers, leaf, dim, [len(documents.held)] * peers.size))


def _cut(leaf: Any, dim: int | str, groups: list[list[tuple[slice, range]]]) -> Iterator[list[Any]]:
    """For each group of rows, what makes each document's value. Only the documents that run need a mask."""
    counts = [pieces[0][0].stop - pieces[0][0].start for pieces in groups]
    if isinstance(dim, int):
        # By `split`, whose backward is one concatenation. A slice's would fill a whole row for each document.
        rows = leaf.split(counts, dim - 1) if leaf.shape[dim - 1] > 1 else [leaf] * len(groups)
        for its_rows, pieces in zip(rows, groups, strict=True):
            yield [part.contiguous for part in its_rows.split([len(columns) for _, columns in pieces], dim)]
        return

    def value(rows: int, length: int) -> Any:
        if dim in FORMULAS:
            return FORMULAS[dim](rows, torch.arange(length + 1, device=leaf.device)).to(leaf.dtype)
        return leaf.build(rows, length) if isinstance(leaf, LazyMask) else leaf

    for count, pieces in zip(counts, groups, strict=True):
        yield [partial(value, count, len(columns)) for _, columns in pieces]


def _narrow(output: Any, dim: int | str, start: int, length: int) -> Any:
    return output.narrow(dim, start, length) if isinstance(dim, int) else None if dim == DROPPED else output


def _join(parts: list[Any], dim: int | str, dims_before: int) -> Any:
    if not isinstance(dim, int) or len(parts) == 1:
        return parts[0]
    if not parts[0].is_floating_point() and dim < parts[0].ndim - 1:
        # An indexer picks fewer keys in a short document. transformers takes -1 for none.
        most = max(part.shape[-1] for part in parts)
        parts = [F.pad(part, (0, most - part.shape[-1]), value=-1) for part in parts]
    return torch.cat(parts, dim - dims_before)
