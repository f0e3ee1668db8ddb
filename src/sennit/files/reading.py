"""Reads parts of a model's weights from its files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sennit.core.region import Region
from sennit.core.weights import list_weights
from sennit.errors import ModelError
from sennit.files.conversions import Conversion, Conversions
from sennit.files.entries import FLOATS, Entry
from sennit.files.quantization.encoding import Quantized
from sennit.kernels.dequantize.formats import QuantFormat

CHUNK_ELEMENTS = 2**22
"""How much of a tensor is read at once, unless one row or expert has more."""


class WeightFiles:
    def __init__(self, entries: list[Entry], skeleton: Any) -> None:
        self._skeleton = skeleton
        self._expected = skeleton.state_dict()
        self._conversions: dict[str, tuple[Conversion, str]] = {}
        conversions = Conversions.of(entries, skeleton, self._expected)
        self.unused = [entry.key for entry in conversions.unused]
        for conversion in conversions.by_target.values():
            for name in _check_shapes(conversion, skeleton, self._expected):
                self._conversions[name] = (conversion, name)
        for weight in list_weights(skeleton):
            stored = [self._conversions[name] for name in weight.names if name in self._conversions]
            self._check_still_tied(stored)
            self._conversions.update(dict.fromkeys(weight.names, stored[0]) if stored else {})

    def __contains__(self, name: str) -> bool:
        return name in self._conversions

    def dtype(self, name: str) -> torch.dtype:
        return FLOATS.get(self._conversions[name][0].first.dtype, torch.float32)

    def reads_rows(self, name: str) -> bool:
        """Whether a run of its rows can be read without the others."""
        conversion, _ = self._conversions[name]
        return conversion.converter is None or conversion.experts > 0

    def quant_format(self, name: str) -> QuantFormat | None:
        """Of a stack of experts whose codes and scales can be put together as they are."""
        conversion, _ = self._conversions[name]
        entries = [entry for entries in conversion.entries.values() for entry in entries]
        quant_formats = {entry.quant_format if isinstance(entry, Quantized) else None for entry in entries}
        if len(quant_formats) > 1 or (quant_format := quant_formats.pop()) is None or not self.reads_rows(name):
            return None
        if conversion.converter is None:
            return replace(quant_format, transposed=quant_format.transposed != conversion.is_transposed)
        _, rows, columns = self._expected[name].shape
        return (
            replace(quant_format, rows=rows)
            if columns == quant_format.columns and not quant_format.transposed
            else None
        )

    def read_quantized(self, name: str, region: Region, parts: Sequence[Tensor]) -> None:
        """Fills the codes and the scales of the region's experts."""
        conversion, made = self._conversions[name]
        for slot, expert in enumerate(region.indices(0)):
            one = range(expert, expert + 1)
            for which, part in enumerate(parts):
                read = partial(_quantized_part, which, None if conversion.converter else one)
                found = (
                    conversion.convert(self._skeleton, read, one)[made]
                    if conversion.converter
                    else read(conversion.first)
                )
                part[slot : slot + 1].view(torch.uint8).copy_(found)

    def read(self, name: str, region: Region, stored: Tensor) -> None:
        conversion, made = self._conversions[name]
        if not region.runs or not self.reads_rows(name):
            region.take(conversion.convert(self._skeleton, _whole)[made], stored)
            return
        length = max(1, CHUNK_ELEMENTS // max(1, math.prod(self._expected[made].shape[1:])))
        done = 0
        for rows in (run[start : start + length] for run in region.runs[0] for start in range(0, len(run), length)):
            values = conversion.convert(self._skeleton, _whole if conversion.converter else _rows(rows), rows)[made]
            Region(((range(len(rows)),), *region.runs[1:])).take(values, stored[done : done + len(rows)])
            done += len(rows)

    def _check_still_tied(self, stored: list[tuple[Conversion, str]]) -> None:
        if len(stored) < 2:
            return
        first, *others = (conversion.convert(self._skeleton, _whole)[name] for conversion, name in stored)
        if not all(torch.equal(first, other) for other in others):
            raise ModelError(
                f"The config ties {stored[0][1]} to {stored[1][1]}, but {stored[0][0].first.file} has other "
                "values for each. Override the config with tie_word_embeddings=False."
            )


def _whole(entry: Entry) -> Tensor:
    return entry.read()


def _quantized_part(which: int, rows: range | None, entry: Any) -> Tensor:
    """As bytes, since PyTorch cannot stack every type of scale."""
    return entry.read_parts(range(entry.shape[0]) if rows is None else rows)[which].contiguous().view(torch.uint8)


def _rows(rows: range) -> Callable[[Entry], Tensor]:
    return lambda entry: entry.read(rows)


def _check_shapes(conversion: Conversion, skeleton: Any, expected: dict[str, Tensor]) -> list[str]:
    """Runs the conversion on shapes alone. Returns the names of the tensors that it makes."""
    first = conversion.first
    advice = "Use the config that was saved with these weights."
    for entry in (entry for entries in conversion.entries.values() for entry in entries if entry.dtype not in FLOATS):
        if expected[conversion.target].is_floating_point():
            raise ModelError(
                f"{entry.file} holds {entry.key} as {entry.dtype}, and quantized weights need a quantization_config "
                f"that describes them. {advice}"
            )
    # Experts of one shape need only one of them converted.
    are_alike = all(len({entry.shape for entry in entries}) == 1 for entries in conversion.entries.values())
    experts = conversion.experts if are_alike else 0
    try:
        made = conversion.convert(
            skeleton, lambda it: torch.empty(it.shape, device="meta"), range(1) if experts else None
        )
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{first.file}: {first.key} and its like do not fit together ({error}). {advice}") from None
    for name, tensor in made.items():
        shape = [experts, *tensor.shape[1:]] if experts else list(tensor.shape)
        if name in expected and shape != list(expected[name].shape):
            raise ModelError(
                f"{first.file} gives {name} the shape {shape}, but the config says "
                f"{list(expected[name].shape)}. {advice}"
            )
    return [name for name in made if name in expected]
