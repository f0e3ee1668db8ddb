"""Rounds weights as the formats that models ship in do. An export and `qat` both use it, and so get the same values.

A matrix is cut into blocks. Each block gets a scale from its largest value, and each value the nearest of the format's
numbers, times that scale. Rounding a second time changes nothing.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.dequantize.formats import FP4

LARGEST = {"fp8": 448.0, "mxfp4": 6.0, "int4": 7.0}
STILL_NEAREST = {"fp8": 464.0, "mxfp4": 7.0}
"""Half a step past the largest number. A scale that is a power of two doubles only for a value past this.

Otherwise the least change to a block's largest value would halve the resolution of all its others.
"""
POWER_OF_TWO = "float8_e8m0fnu"
BLOCK_DIMS = (-3, -1)
"""Within a block, of [..., block rows, height, block columns, width]."""


@dataclass(frozen=True)
class Rounding:
    """The fields are plain, so that a checkpoint can hold them."""

    format: str
    block: tuple[int, int]
    """So many outputs and so many inputs share a scale. The last block of either may be partial."""
    scale_type: str
    transposed: bool = False
    """Whether the matrix is [inputs, outputs]."""
    parts: int = 1
    """The files have this many matrices for the one, such as a gate and an up projection. Each has its own blocks."""

    def __call__(self, values: Tensor) -> Tensor:
        """The rounded values, in fp32."""
        matrices = values.mT if self.transposed else values
        matrices = matrices.unflatten(-2, (self.parts, -1))
        numbers, scales = self._quantize_blocks(self._in_blocks(matrices))
        rounded = _from_blocks(numbers.mul_(scales), matrices.shape).flatten(-3, -2)
        return rounded.mT if self.transposed else rounded

    def quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, as bytes of [..., outputs, bytes], and the scales, of [..., block rows, block columns]."""
        matrices = values.mT if self.transposed else values
        numbers, scales = self._quantize_blocks(self._in_blocks(matrices))
        codes = self._codes(_from_blocks(numbers, matrices.shape))
        return codes, scales.squeeze(BLOCK_DIMS).to(getattr(torch, self.scale_type))

    def _in_blocks(self, matrices: Tensor) -> Tensor:
        *_, outputs, inputs = matrices.shape
        height = min(self.block[0], outputs)
        width = min(self.block[1], inputs)
        padded = matrices.float()
        if inputs % width or outputs % height:
            padded = F.pad(padded, (0, -inputs % width, 0, -outputs % height))
        return padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))

    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        highest = blocks.amax(BLOCK_DIMS, keepdim=True)
        lowest = blocks.amin(BLOCK_DIMS, keepdim=True)
        # A GPU divides by a plain number as a product, which rounds twice.
        limits = STILL_NEAREST if self.scale_type == POWER_OF_TWO else LARGEST
        largest = torch.full_like(highest, limits[self.format])
        scales = self._storable(torch.maximum(highest, -lowest) / largest)
        if self.format == "int4":
            # Some makers use the code -8, and some do not. Taking the better of the two keeps either's values.
            tighter = self._storable(torch.maximum(highest / largest, lowest / -8))
            scales = torch.where(self._error(blocks, tighter) < self._error(blocks, scales), tighter, scales)
        return self._nearest(blocks / scales), scales

    def _error(self, blocks: Tensor, scales: Tensor) -> Tensor:
        """The largest in each block. Unlike a sum, that is the same on every device."""
        return self._nearest(blocks / scales).mul_(scales).sub_(blocks).abs_().amax(BLOCK_DIMS, keepdim=True)

    def _storable(self, scales: Tensor) -> Tensor:
        if self.scale_type == POWER_OF_TWO:
            # The next one upwards.
            mantissa, exponent = torch.frexp(scales.clamp(min=torch.finfo().tiny))
            exponent = exponent - (mantissa == 0.5).int()
            return ((exponent + 127) << 23).view(torch.float32)
        stored = scales.to(getattr(torch, self.scale_type)).float()
        return stored.masked_fill(stored == 0, 1)

    def _nearest(self, scaled: Tensor) -> Tensor:
        """It may change `scaled`. A tie goes to the even code."""
        if self.format == "int4":
            return scaled.round_().clamp_(-8, 7)
        scaled.clamp_(-LARGEST[self.format], LARGEST[self.format])
        if self.format == "fp8":
            return scaled.to(torch.float8_e4m3fn).float()
        # FP4's numbers are 0.5 apart below 2, 1 apart below 4, and 2 apart from there.
        spacing = scaled.abs().mul_(0.5).floor_().clamp_(0.5, 2)
        return scaled.div_(spacing).round_().mul_(spacing)

    def _codes(self, numbers: Tensor) -> Tensor:
        if self.format == "fp8":
            return numbers.to(torch.float8_e4m3fn).contiguous().view(torch.uint8)
        if self.format == "int4":
            nibbles = (numbers + 8).to(torch.uint8)
        else:
            magnitudes = torch.bucketize(numbers.abs().contiguous(), numbers.new_tensor(FP4), out_int32=True)
            nibbles = magnitudes.to(torch.uint8) | numbers.signbit().to(torch.uint8) << 3
        nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
        return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


@dataclass(frozen=True)
class FakeQuant:
    """What `qat` makes of one weight."""

    option: str
    """The value of `qat`."""
    rounding: Rounding
    dtype: str
    """The type of a pass. The weight and its adapter's factors are in it before they are merged and rounded."""

    def __call__(self, base: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        """`base + left @ right`, rounded, in fp32."""
        merged = base.float()
        if left is not None and right is not None:
            merged = (left.float() @ right.float()).add_(merged)
        return self.rounding(merged)
