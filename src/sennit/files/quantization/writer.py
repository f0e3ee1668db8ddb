"""Writes the files of a quantized export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sennit.files.entries import FLOATS, Entry
from sennit.files.quantization.encoding import Encoding, Quantized
from sennit.files.quantization.scheme import Scheme
from sennit.files.quantization.survival import Survival
from sennit.files.writers import ModelWriter

CHUNK_ELEMENTS = 2**25
"""A stack is rounded so many values at a time, since rounding needs several copies of them."""


@dataclass
class QuantizedWriter(ModelWriter):
    scheme: Scheme
    survival: Survival = field(default_factory=Survival)
    """Of this rank's files."""

    @cached_property
    def _in_source(self) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.form.source.entries} if self.form.source else {}

    def _in_file_form(self, values: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for key, value in super()._in_file_form(values).items():
            entry = self._in_source.get(key)
            if key in self.scheme.encodings:
                tensors |= self._encode(self.scheme.encodings[key], value, entry)
            else:
                tensors[key] = value.to(FLOATS.get(entry.dtype, value.dtype)) if entry else value
        return tensors

    def _encode(self, encoding: Encoding, values: Tensor, entry: Entry | None) -> dict[str, Tensor]:
        """What has not changed keeps the source's bytes."""
        if entry is not None and entry.shape != values.shape:
            entry = None
        length = max(1, CHUNK_ELEMENTS // values[0].numel()) if values.ndim == 3 else len(values)
        chunks = []
        is_unchanged = []
        for start in range(0, len(values), length):
            rows = range(start, min(start + length, len(values)))
            trained = values[rows.start : rows.stop].float()
            source = entry.read(rows).float() if entry else None
            # In a 16-bit run, frozen weights are kept in 16 bits.
            is_same = source is not None and any(torch.equal(trained, source.to(it).float()) for it in FLOATS.values())
            is_unchanged.append(is_same)
            if source is not None and not is_same:
                self.survival += Survival.of(source, trained, encoding.rounding)
            chunks.append(trained)
        if all(is_unchanged) and self.scheme.is_the_sources and entry is not None:
            return self._as_stored(entry)
        parts = [encoding.encode(each) for each in chunks]
        # As bytes, since PyTorch cannot join every 8-bit type.
        return {
            key: torch.cat([part[key].view(torch.uint8) for part in parts]).view(first.dtype)
            for key, first in parts[0].items()
        }

    def _as_stored(self, entry: Entry) -> dict[str, Tensor]:
        if self.scheme.is_the_sources and isinstance(entry, Quantized):
            return {each.key: each.read() for each in entry.stored}
        return super()._as_stored(entry)

    def _config(self) -> Any:
        config = super()._config()
        shipped = self.form.source.config if self.form.source and self.scheme.is_the_sources else {}
        is_in_text_config = "quantization_config" in (shipped.get("text_config") or {})
        if is_in_text_config:
            config.get_text_config().quantization_config = self.scheme.settings
        if "quantization_config" in shipped or not is_in_text_config:
            config.quantization_config = self.scheme.settings
        return config
