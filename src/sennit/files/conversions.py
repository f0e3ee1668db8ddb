"""Which tensors of a model's files make which of its weights. Names and stacking may differ, as transformers says."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from sennit.files.entries import Entry


@dataclass
class Conversion:
    """The entries that some of the model's tensors are made from."""

    target: str
    converter: Any
    """None if the tensor is one entry, under whatever name."""
    entries: dict[str | None, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    """By the converter's pattern that they match."""
    is_transposed: bool = False
    """Whether that one entry is a stack whose matrices are transposed."""

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))[0]

    @property
    def experts(self) -> int:
        """If it only stacks this many entries of each kind, so that any of them can be left out. Otherwise 0."""
        if self.converter is None or len(counts := set(map(len, self.entries.values()))) > 1:
            return 0
        first, *others = self.converter.operations
        joins_within_experts = all(isinstance(other, Concatenate) and other.dim != 0 for other in others)
        return counts.pop() if isinstance(first, MergeModulelist) and first.dim == 0 and joins_within_experts else 0

    def convert(self, model: Any, load: Callable[[Entry], Tensor], experts: range | None = None) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: load(self.first).mT if self.is_transposed else load(self.first)}
        converter = copy.deepcopy(self.converter)
        for pattern, entries in self.entries.items():
            for entry in entries if experts is None else entries[experts.start : experts.stop]:
                converter.add_tensor(self.target, entry.key, pattern, load(entry))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


class Conversions(NamedTuple):
    by_target: dict[str, Conversion]
    unused: list[Entry]
    transforms: list[Any]
    """Those of transformers' that the files have needed."""

    @classmethod
    def of(cls, entries: Sequence[Entry], skeleton: Any, expected: Mapping[str, Tensor]) -> "Conversions":
        transforms = get_model_conversion_mapping(skeleton)
        prefix = skeleton.base_model_prefix
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        found: dict[str, Conversion] = {}
        unused = []
        for entry in sorted(entries, key=lambda entry: dot_natural_key(entry.key)):
            target, pattern = rename_source_key(entry.key, renamings, converters, prefix, expected)
            if target not in expected:
                target, pattern = rename_source_key(entry.key, [], [], prefix, expected)
            if target not in expected:
                unused.append(entry)
                continue
            if target not in found:
                found[target] = _conversion(target, by_pattern.get(pattern), entry.shape == expected[target].shape)
            found[target].entries[pattern].append(entry)
        return cls(found, unused, [transform for transform in transforms if transform.was_used()])


def _conversion(target: str, converter: Any, has_models_shape: bool) -> Conversion:
    """A transposed stack needs no converter, which could neither take a part of it nor give it back transposed."""
    first, *others = converter.operations if converter else [None]
    if others or not isinstance(first, Transpose) or {first.dim0, first.dim1} != {1, 2}:
        return Conversion(target, converter)
    return Conversion(target, None, is_transposed=not (first.check_dims and has_models_shape))
