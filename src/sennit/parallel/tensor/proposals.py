"""Guesses, from names and shapes, how a pairing could be split. A trial decides which guess is right, if any."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from sennit.core.weights import own_parameters
from sennit.model.linear import output_dim, widths
from sennit.model.lora.layers import AdaptedLinear, factor_names
from sennit.model.structure import joined
from sennit.parallel.tensor.pairing import Pairing
from sennit.parallel.tensor.split import ModuleSplit, Partition

HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads")
GROUPS = ("num_key_value_groups", "n_rep")
HEAD_WIDTHS = ("v_head_dim", "head_dim", "attention_head_size", "head_size")
TOTAL_WIDTHS = ("all_head_size", "split_size", "embed_dim", "hidden_size", "inner_dim", "intermediate_size")
KEY_OR_VALUE = re.compile(r"w?(k|v|key|value)(_proj|_lin)?")
LORA_A, LORA_B = factor_names("weight")


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int

    @classmethod
    def of(cls, model: nn.Module, pairing: Pairing) -> "Heads | None":
        """None if the pairing is not attention."""
        module = model.get_submodule(pairing.entry)
        (width, _) = widths(model.get_submodule(pairing.row))
        head_width = _first(module, HEAD_WIDTHS)
        query = _first(module, HEADS) or (head_width and width // head_width)
        is_mlp = len(pairing.columns) == 1 and widths(model.get_submodule(pairing.columns[0]))[1] == width
        if not query or is_mlp:
            return None
        return cls(query, _first(module, KV_HEADS) or max(query // (_first(module, GROUPS) or 1), 1))

    def fit(self, ranks: int) -> bool:
        return self.query % ranks == 0 and (self.key_value % ranks == 0 or ranks % self.key_value == 0)


def propose(model: nn.Module, pairing: Pairing, ranks: int) -> Iterator[ModuleSplit]:
    """The cheapest first. Nothing if the widths do not divide."""
    heads = Heads.of(model, pairing)
    row = model.get_submodule(pairing.row)
    width = widths(row)[0]
    entry = model.get_submodule(pairing.entry)
    row_name = pairing.inside(pairing.row)
    entry_name = pairing.inside(pairing.entry)
    columns = {pairing.inside(path): model.get_submodule(path) for path in pairing.columns}
    options = [_cuts(name, widths(column)[1], width, heads, ranks) for name, column in columns.items()]
    for chosen in itertools.product(*options) if width % ranks == 0 else ():
        slices = {f"{row_name}.weight": (1 - output_dim(row), Partition(((width, ranks),)))}
        if isinstance(row, AdaptedLinear):
            slices[f"{row_name}.{LORA_A}"] = (1, Partition(((width, ranks),)))
        selected = {}
        gathered = []
        sizes = {joined(row_name, "nx" if output_dim(row) else "in_features"): width // ranks}
        for (name, column), cut in zip(columns.items(), chosen, strict=True):
            total = widths(column)[1]
            norm = _norm_over_all_heads(entry, name, total) if heads and total > width // heads.query else None
            if cut.is_shared(ranks):
                selected[joined(entry_name, norm) if norm else name] = cut
                continue
            gathered += [joined(entry_name, norm)] if norm else []
            slices[f"{name}.weight"] = (output_dim(column), cut)
            slices |= {f"{name}.bias": (0, cut)} if column.bias is not None else {}
            slices |= {f"{name}.{LORA_B}": (0, cut)} if isinstance(column, AdaptedLinear) else {}
            sizes[joined(name, "nf" if output_dim(column) else "out_features")] = total // ranks
        for name, parameter in entry.named_parameters(recurse=False):
            if heads and parameter.shape[:1] == (heads.query,):
                slices[joined(entry_name, name)] = (0, Partition(((heads.query, ranks),)))
        # One boundary for all columns makes one all-reduce in backward, but a residual must not pass through it.
        for entries in ((entry_name,), tuple(columns)):
            for local in _local_attributes(entry, heads, width, ranks):
                attributes = sizes | {joined(entry_name, name): value for name, value in local.items()}
                yield ModuleSplit(slices, entries, row_name, selected, tuple(gathered), attributes)


def _cuts(name: str, total: int, row_width: int, heads: Heads | None, ranks: int) -> list[Partition]:
    """A fused layer has its parts one after the other, or interleaved."""
    layouts: list[tuple[tuple[int, int], ...]] = [((total, ranks),)]
    if heads is None:
        if total == 2 * row_width:
            layouts.insert(0, ((row_width, ranks),) * 2)
    else:
        pieces = min(heads.key_value, ranks)
        key_width = row_width // heads.query * heads.key_value
        if KEY_OR_VALUE.fullmatch(name.rpartition(".")[2]):
            layouts = [((total, pieces),)]
        elif total == row_width + 2 * key_width:
            layouts.insert(0, ((row_width, ranks), (key_width, pieces), (key_width, pieces)))
    return [Partition(layout) for layout in layouts if all(width % pieces == 0 for width, pieces in layout)]


def _norm_over_all_heads(entry: nn.Module, column: str, width: int) -> str | None:
    letter = column.rpartition(".")[2][0]
    for name, child in entry.named_children():
        shape = getattr(own_parameters(child).get("weight"), "shape", None)
        if re.fullmatch(rf"{letter}(uery|ey)?_(layer_?)?norm", name) and shape == (width,):
            return name
    return None


def _local_attributes(entry: nn.Module, heads: Heads | None, width: int, ranks: int) -> list[dict[str, int]]:
    counts: dict[str, int] = {}
    if heads:
        query = heads.query // ranks
        key_value = max(heads.key_value // ranks, 1)
        for names, value in ((HEADS, query), (KV_HEADS, key_value), (GROUPS, query // key_value)):
            counts |= {name: value for name in names if _first(entry, (name,))}
    totals = {name: width // ranks for name in TOTAL_WIDTHS if _first(entry, (name,)) == width}
    choices = [counts, counts | totals] if totals else [counts]
    if heads and "config" in vars(entry):
        choices.append(choices[-1] | {"config.num_attention_heads": query, "config.num_key_value_heads": key_value})
    return choices


def _first(module: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := vars(module).get(name)) is int and value > 0), None)
