"""Stacks of frozen experts in 4 or 8 bits. An expert is one row of bytes, so ranks cut and move it like any other."""

import math
import threading
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.region import Box
from sennit.kernels.cpu import native

FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The quantiles of a normal distribution that QLoRA uses (Dettmers et al., 2023).
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
NIBBLES = {"nf4": NF4, "mxfp4": (*FP4, *(-value for value in FP4)), "int4": tuple(map(float, range(-8, 8)))}
"""What the codes of the 4-bit formats stand for."""
BYTES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
BLOCK = 64
"""Values that share a scale in the formats that `quantize` makes."""
ALIGNMENT = 16
CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class QuantFormat:
    """A value is its code's number times its block's scale. Blocks run along a row, whose last may be partial.

    An expert's bytes are its codes, then its scales. The fields are plain, so that a checkpoint can hold them.
    """

    format: str
    rows: int
    columns: int
    transposed: bool = False
    """Whether the model's matrix is [columns, rows]."""
    block: int = BLOCK
    scale_type: str = "float32"

    def __repr__(self) -> str:
        return f"{self.format} {self.rows}x{self.columns}{'.T' * self.transposed} by {self.block} {self.scale_type}"

    @property
    def bits(self) -> int:
        return 4 if self.format in NIBBLES else 8

    @property
    def nbytes(self) -> int:
        return sum(_aligned(self.rows * width * dtype.itemsize) for width, dtype in self._parts)

    @property
    def _parts(self) -> list[tuple[int, torch.dtype]]:
        codes = math.ceil(self.columns * self.bits / 8)
        scales = math.ceil(self.columns / self.block)
        return [(codes, torch.uint8), (scales, getattr(torch, self.scale_type))]

    def parts(self, experts: Tensor) -> list[Tensor]:
        """Views of the codes and of the scales, each [experts, rows, width]."""
        views = []
        rest = experts.detach().view(torch.uint8)
        for width, dtype in self._parts:
            size = self.rows * width * dtype.itemsize
            views.append(rest[:, :size].view(dtype).unflatten(1, (self.rows, width)))
            rest = rest[:, _aligned(size) :]
        return views

    def dequantize(
        self, codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32, room: Tensor | None = None
    ) -> Tensor:
        """[..., rows, columns]. Every path multiplies in fp32 and rounds once, so all give the same values.

        The result may be written into `room`.
        """
        is_regular = self.bits == 4 and self.columns % self.block == 0 and self.block % 32 == 0 and codes.numel() > 0
        if is_regular and codes.is_cpu and native.takes(values := torch.empty(0, dtype=dtype)):
            values = values.new_empty(*codes.shape[:-1], self.columns) if room is None else room
            read = codes.contiguous(), scales.float().contiguous(), nibble_values(self.format, codes.device)
            native.call("unpack_nibbles", dtype, scales.numel(), self.block, self._first_shift, *read, values)
            return values
        return self.reference_dequantize(codes, scales).to(dtype)

    def reference_dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        if self.bits == 8:
            numbers = codes.view(BYTES[self.format]).float()
        else:
            halves = torch.stack([codes >> self._first_shift, codes >> 4 - self._first_shift], dim=-1) & 15
            numbers = nibble_values(self.format, codes.device)[halves.flatten(-2)[..., : self.columns].int()]
        return self._in_blocks(numbers).mul_(scales.float()[..., None]).flatten(-2)[..., : self.columns]

    def quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest codes, and the scales. A row's depend on that row alone, so they are the same in every layout."""
        blocks = self._in_blocks(values.float())
        scales = blocks.abs().amax(dim=-1, keepdim=True)
        if self.format == "int8":
            # A GPU divides by a number as a product, which rounds twice.
            scales = scales / torch.full_like(scales, 127)
        numbers = (blocks / scales.clamp(min=torch.finfo().tiny)).flatten(-2)
        if self.format == "int8":
            return numbers[..., : self.columns].round().to(torch.int8).view(torch.uint8), scales[..., 0]
        table = nibble_values(self.format, values.device)
        nearest = torch.bucketize(numbers.contiguous(), (table[1:] + table[:-1]) / 2, out_int32=True).to(torch.uint8)
        return (nearest[..., ::2] << 4 | nearest[..., 1::2])[..., : self._parts[0][0]], scales[..., 0]

    @property
    def _first_shift(self) -> int:
        """NF4 has a byte's first value in the high half, as bitsandbytes does. The shipped formats have it low."""
        return 4 if self.format == "nf4" else 0

    def _in_blocks(self, values: Tensor) -> Tensor:
        block = min(self.block, self.columns + self.columns % 2)  # A block may be said to be longer than a row.
        missing = -self.columns % block
        return (F.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, block))


@dataclass(frozen=True)
class QuantizedStack:
    """Stands for a tensor of [experts, height, width]. Indexing it dequantizes only the experts that are asked for."""

    experts: Tensor
    """[experts, bytes], which may be viewed as any type."""
    quant_format: QuantFormat
    dtype: torch.dtype = torch.float32

    def __len__(self) -> int:
        return len(self.experts)

    @property
    def shape(self) -> torch.Size:
        matrix = self.quant_format.rows, self.quant_format.columns
        return torch.Size([len(self), *(reversed(matrix) if self.quant_format.transposed else matrix)])

    @property
    def mT(self) -> "QuantizedStack":
        return replace(self, quant_format=replace(self.quant_format, transposed=not self.quant_format.transposed))

    def __getitem__(self, index: int | slice | Box) -> Tensor:
        if isinstance(index, int):
            return self[index : index + 1][0]
        if isinstance(index, tuple):
            return self[index[0]][:, *index[1:]]
        codes, scales = self.quant_format.parts(self.experts[index])
        values = self.quant_format.dequantize(codes, scales, self.dtype)
        return values.mT if self.quant_format.transposed else values

    def __setitem__(self, index: Box, values: Tensor) -> None:
        """Of whole experts."""
        length = max(1, CHUNK_ELEMENTS // self.quant_format.columns)
        for expert, matrix in zip(self.experts.detach()[index[0]].zero_(), values, strict=True):
            rooms = (part[0].split(length) for part in self.quant_format.parts(expert[None]))
            chunks = (matrix.T if self.quant_format.transposed else matrix).split(length)
            for rows, *parts in zip(chunks, *rooms, strict=True):
                for room, part in zip(parts, self.quant_format.quantize(rows.to(expert.device)), strict=True):
                    room.copy_(part)


@dataclass(frozen=True)
class ExpertByExpert:
    """Dequantizes each expert over the one before. Fresh memory for each would leave gigabytes of holes in the heap."""

    stack: QuantizedStack

    def __getitem__(self, expert: int) -> Tensor:
        quant_format = self.stack.quant_format
        dtype = self.stack.dtype
        codes, scales = quant_format.parts(self.stack.experts[expert : expert + 1])
        room = _room(quant_format.rows, quant_format.columns, dtype, threading.get_ident()) if codes.is_cpu else None
        values = quant_format.dequantize(codes[0], scales[0], dtype, room)
        return values.T if quant_format.transposed else values


@lru_cache(4)
def _room(rows: int, columns: int, dtype: torch.dtype, _thread: int) -> Tensor:
    return torch.empty(rows, columns, dtype=dtype, device="cpu")


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def nibble_values(format: str, device: torch.device) -> Tensor:
    return torch.tensor(NIBBLES[format], device="cpu").to(device, non_blocking=True)
