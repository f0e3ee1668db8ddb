"""The tensors of a model's files with some experts left out, as a description that is read only when it is needed.

The cut is made on the files' own tensors, so names, types, and the codes and scales of a quantized model stay bit for
bit. Files hold experts in two ways. Those that are stored one by one are left out or renumbered. A tensor with an entry
for each expert, such as a stack or a router's weight, gives only the entries that stay.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sennit.files.conversions import Conversion, Conversions
from sennit.files.entries import TYPES, Entry, entries_of, weight_paths
from sennit.files.quantization.encoding import Quantized
from sennit.files.source import Source
from sennit.probe.cuts import Cut
from sennit.probe.rule import Unfit, trial

Kept = Sequence[Sequence[int]]
"""For each MoE layer, the old numbers of the experts that stay."""
NUMBERED = re.compile(r"(.*\.)(\d+)(\..*|)")
"""A key around its last number, which is the expert's where experts are stored one by one."""


@dataclass(frozen=True)
class KeptEntries(Entry):
    """The entries `kept` of the tensor `whole`, along `dim`."""

    whole: Entry
    dim: int
    kept: tuple[int, ...]

    def read(self, rows: range | None = None) -> Tensor:
        if self.dim > 0:
            return self.whole.read(rows).index_select(self.dim, torch.tensor(self.kept))
        experts = self.kept if rows is None else self.kept[rows.start : rows.stop]
        values = torch.empty(len(experts), *self.shape[1:], dtype=TYPES[self.dtype])
        for place, expert in enumerate(experts):
            values[place : place + 1] = self.whole.read(range(expert, expert + 1))
        return values


class StoredTensors:
    def __init__(self, source: Source, skeleton: Any, cuts: Mapping[str, Cut], experts: int) -> None:
        """Raises `Unfit` if the files hold the experts in a way that cannot be cut."""
        self.entries = [entry for path in weight_paths(source.name, source.hub) for entry in entries_of(path)]
        """As the files have them: a quantized tensor is its codes and its scales."""
        self._one_by_one: dict[str, int] = {}
        """The MoE layer of the experts whose keys have this start before their number."""
        self._along: dict[str, Cut] = {}
        conversions = Conversions.of(source.entries, skeleton, skeleton.state_dict())
        self.unused = [entry.key for entry in conversions.unused]
        """The tensors that the model does not load."""
        for name, cut in cuts.items():
            conversion = conversions.by_target.get(name)
            if conversion is None:
                raise Unfit(f"its files do not hold {name} as a tensor of its own")
            if conversion.experts == experts and cut.dim == 0:
                for entries in conversion.entries.values():
                    self._one_by_one[_start_of_numbered(entries)] = cut.layer
                continue
            dims = (dim for dim, length in enumerate(conversion.first.shape) if length == experts)
            dim = next((dim for dim in dims if _becomes(conversion, skeleton, dim, cut.dim)), None)
            if dim is None:
                raise Unfit(f"its files hold the experts of {name} neither one by one nor stacked")
            for entry in itertools.chain(*conversion.entries.values()):
                self._along |= dict.fromkeys(_keys_in_files(entry, source, dim, experts), Cut(cut.layer, dim))

    def keeping(self, kept: Kept) -> list[Entry]:
        entries: list[Entry] = []
        for entry in self.entries:
            numbered = NUMBERED.fullmatch(entry.key)
            if cut := self._along.get(entry.key):
                stay = tuple(kept[cut.layer])
                shape = (*entry.shape[: cut.dim], len(stay), *entry.shape[cut.dim + 1 :])
                entries.append(KeptEntries(entry.file, entry.key, shape, entry.dtype, 0, entry, cut.dim, stay))
            elif numbered and numbered[1] in self._one_by_one:
                start, expert, end = numbered.groups()
                stay = tuple(kept[self._one_by_one[start]])
                if int(expert) in stay:
                    entries.append(replace(entry, key=f"{start}{stay.index(int(expert))}{end}"))
            else:
                entries.append(entry)
        return entries


@trial
def _becomes(conversion: Conversion, skeleton: Any, in_files: int, in_model: int) -> None:
    """Whether loading turns one dimension of the files into the model's, whatever it does within each expert.

    Three made-up experts, each filled with its own number, go through the conversion and must come out unmixed.
    """

    def numbered(shape: Sequence[int], dim: int) -> Tensor:
        filled = [torch.full((*shape[:dim], *shape[dim + 1 :]), number, dtype=torch.uint8) for number in range(3)]
        return torch.stack(filled, dim)

    for made in conversion.convert(skeleton, lambda entry: numbered(entry.shape, in_files)).values():
        if not torch.equal(made, numbered(made.shape, in_model)):
            raise Unfit("loading mixes the experts")


def _keys_in_files(entry: Entry, source: Source, dim: int, experts: int) -> list[str]:
    """Those to cut. A quantized tensor is stored as its codes and its scales, and its inputs may have scales too."""
    parts = [*entry.stored] if isinstance(entry, Quantized) else [entry]
    parts += [scale for scale in source.activation_scales if scale.key.startswith(entry.key.removesuffix("weight"))]
    # One number serves any experts.
    parts = [part for part in parts if part.shape not in ((), (1,))]
    for part in parts:
        if part.shape[dim : dim + 1] != (experts,):
            raise Unfit(f"its files share {part.key} between experts")
    return [part.key for part in parts]


def _start_of_numbered(entries: Sequence[Entry]) -> str:
    """What comes before the expert's number in the keys of one matrix of each expert."""
    first = NUMBERED.fullmatch(entries[0].key)
    if not first or any(entry.key != f"{first[1]}{expert}{first[3]}" for expert, entry in enumerate(entries)):
        raise Unfit(f"its files do not number the experts from 0 in keys like {entries[0].key}")
    return first[1]
