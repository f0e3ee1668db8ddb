"""Reads parts of a model's weights from its files, whose names and stacking may differ from the modules'."""

import copy
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils import cached_file

from sennit.core.region import Region
from sennit.core.weights import list_weights
from sennit.errors import ModelError
from sennit.files.hub import download_lock

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FILE_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Entry:
    """One tensor in one file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def mapped(self) -> torch.Tensor:
        """A view of the memory-mapped file. Only the pages that are touched are read."""
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)


@dataclass
class Conversion:
    """The entries that some of the model's tensors are made from."""

    target: str
    converter: Any
    entries: list[tuple[Entry, str | None]] = field(default_factory=list)

    def convert(self, model: Any, load: Any, stacked: list[int] | None = None) -> dict[str, torch.Tensor]:
        """With `stacked`, only those of the experts that the files store one by one."""
        if self.converter is None:
            return {self.target: load(self.entries[0][0])}
        converter = copy.deepcopy(self.converter)
        for pattern in dict.fromkeys(pattern for _, pattern in self.entries):
            entries = [entry for entry, its_pattern in self.entries if its_pattern == pattern]
            for entry in entries if stacked is None else [entries[index] for index in stacked]:
                converter.add_tensor(self.target, entry.key, pattern, load(entry))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def stacks(self, experts: int) -> bool:
        """Whether it only stacks `experts` entries of each kind, so that any of them can be left out."""
        if self.converter is None or set(Counter(pattern for _, pattern in self.entries).values()) != {experts}:
            return False
        first, *others = self.converter.operations
        joins_within_experts = all(isinstance(other, Concatenate) and other.dim != 0 for other in others)
        return isinstance(first, MergeModulelist) and first.dim == 0 and joins_within_experts


class WeightFiles:
    def __init__(self, entries: list[Entry], skeleton: Any) -> None:
        self._skeleton = skeleton
        self._conversions: dict[str, tuple[Conversion, str]] = {}
        expected = skeleton.state_dict()
        for conversion in _plan(entries, skeleton, expected):
            for name in _check_shapes(conversion, skeleton, expected):
                self._conversions[name] = (conversion, name)
        for weight in list_weights(skeleton):
            stored = [self._conversions[name] for name in weight.names if name in self._conversions]
            self._check_still_tied(stored)
            self._conversions.update(dict.fromkeys(weight.names, stored[0]) if stored else {})

    @classmethod
    def find(cls, name: str, skeleton: Any, hub: dict[str, Any]) -> "WeightFiles | None":
        """None for a folder with no weights at all."""
        with download_lock(name, hub):
            paths = _weight_paths(name, hub)
        return cls([entry for path in paths for entry in _entries(path)], skeleton) if paths else None

    def __contains__(self, name: str) -> bool:
        return name in self._conversions

    def dtype(self, name: str) -> torch.dtype:
        return FILE_DTYPES.get(self._conversions[name][0].entries[0][0].dtype, torch.float32)

    def read(self, name: str, region: Region, stored: torch.Tensor) -> None:
        conversion, made = self._conversions[name]
        if len(conversion.entries) > 1 and conversion.stacks(len(self._skeleton.get_parameter_or_buffer(name))):
            one = Region(((range(1),), *region.runs[1:]))
            for place, expert in enumerate(region.indices(0)):
                one.take(conversion.convert(self._skeleton, Entry.mapped, [expert])[made], stored[place : place + 1])
        else:
            region.take(conversion.convert(self._skeleton, Entry.mapped)[made], stored)

    def _check_still_tied(self, stored: list[tuple[Conversion, str]]) -> None:
        if len(stored) < 2:
            return
        first, *others = (conversion.convert(self._skeleton, Entry.mapped)[name] for conversion, name in stored)
        if not all(torch.equal(first, other) for other in others):
            raise ModelError(
                f"The config ties {stored[0][1]} to {stored[1][1]}, but {stored[0][0].entries[0][0].file} has other "
                "values for each. Override the config with tie_word_embeddings=False."
            )


def _weight_paths(name: str, hub: dict[str, Any]) -> list[Path]:
    def fetch(file: str) -> Path | None:
        try:
            path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        except OSError as error:
            raise ModelError(f"Cannot get {file} of {name}: {' '.join(str(error).split())[:300]}") from None
        return Path(path) if path else None

    if single := fetch(SINGLE):
        return [single]
    if index := fetch(INDEX):
        try:
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{index} is damaged ({error}). Download or save the model again.") from None
        shards = {file: fetch(file) for file in files}
        if lost := [file for file, path in shards.items() if path is None]:
            raise ModelError(f"{name} lacks {', '.join(lost)}, which {INDEX} lists. Download or copy the model again.")
        return [path for path in shards.values() if path]
    folder = Path(name, hub.get("subfolder", ""))
    strays = sorted(path.name for path in folder.glob("*") if path.suffix in (".safetensors", ".bin", ".pt", ".gguf"))
    if strays or not folder.is_dir():
        found = f", only {strays[0]}" if strays else ""
        raise ModelError(
            f"{name} has no {SINGLE} or {INDEX}{found}. Load it with from_pretrained, and pass that to parallelize "
            "or save it again with save_pretrained."
        )
    return []


def _entries(path: Path) -> list[Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return [Entry(path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()]
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or cut short ({error}). Download or copy it again.") from None


def _plan(entries: list[Entry], skeleton: Any, expected: dict[str, torch.Tensor]) -> list[Conversion]:
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Conversion] = {}
    for entry in sorted(entries, key=lambda entry: dot_natural_key(entry.key)):
        target, pattern = rename_source_key(entry.key, renamings, converters, skeleton.base_model_prefix, expected)
        if target not in expected:
            target, pattern = rename_source_key(entry.key, [], [], skeleton.base_model_prefix, expected)
        if target in expected:
            conversions.setdefault(target, Conversion(target, by_pattern.get(pattern))).entries.append((entry, pattern))
    return list(conversions.values())


def _check_shapes(conversion: Conversion, skeleton: Any, expected: dict[str, torch.Tensor]) -> list[str]:
    """Runs the conversion on shapes alone. Returns the names of the tensors that it makes."""
    first = conversion.entries[0][0]
    if first.dtype not in FILE_DTYPES and expected[conversion.target].is_floating_point():
        raise ModelError(
            f"{first.file} holds {first.key} as {first.dtype}, and quantized weights cannot be trained. "
            "Use a bf16 or fp32 copy of the model."
        )
    advice = "Use the config that was saved with these weights."
    try:
        made = conversion.convert(skeleton, lambda entry: torch.empty(entry.shape, device="meta"))
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{first.file}: {first.key} and its like do not fit together ({error}). {advice}") from None
    for name, tensor in made.items():
        if name in expected and tensor.shape != expected[name].shape:
            raise ModelError(
                f"{first.file} gives {name} the shape {list(tensor.shape)}, but the config says "
                f"{list(expected[name].shape)}. {advice}"
            )
    return [name for name in made if name in expected]
