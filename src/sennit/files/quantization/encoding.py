"""How one quantized tensor lies in a model's files."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.files.entries import TYPES, Entry
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.dequantize.rounding import Rounding


@dataclass(frozen=True)
class Encoding:
    """The types are safetensors' names. Formats keep the same bytes under different ones."""

    rounding: Rounding
    codes_key: str
    codes_type: str
    scales_key: str
    scales_type: str
    shape_key: str | None = None
    """compressed-tensors' INT4 pads its rows to whole words, and so stores the true shape."""
    has_block_dimension: bool = False
    """gpt-oss's codes are [experts, outputs, blocks, bytes]."""

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        codes, scales = self.rounding.quantize(values)
        word = TYPES[self.codes_type]
        codes = F.pad(codes, (0, -codes.shape[-1] % word.itemsize)).view(word)
        if self.has_block_dimension:
            codes = codes.unflatten(-1, (scales.shape[-1], -1))
        tensors = {self.codes_key: codes, self.scales_key: scales.view(TYPES[self.scales_type])}
        if self.shape_key:
            tensors[self.shape_key] = torch.tensor(values.shape)
        return tensors


@dataclass(frozen=True)
class Quantized(Entry):
    """Its values are read exactly, in fp32. Where it needs a type of its own, that is bf16."""

    quant_format: QuantFormat
    read_parts: Callable[[range], tuple[Tensor, Tensor]]
    """The codes and the scales of a run along the first dimension."""
    encoding: Encoding | None
    """None if an export cannot write it."""
    stored: tuple[Entry, ...] = ()
    """The tensors that the files really have for it."""

    def read(self, rows: range | None = None) -> Tensor:
        values = self.quant_format.dequantize(*self.read_parts(range(self.shape[0]) if rows is None else rows))
        return values.mT if self.quant_format.transposed else values
