"""AdamW's step with bf16 moments, on fp32 weights that may be kept as two halves."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sennit.core.region import Box
from sennit.kernels.cpu import native

CHUNK_ELEMENTS = 2**23
"""Bounds the temporary tensors of a step that is made of PyTorch's operators."""


@dataclass(frozen=True)
class SplitMaster:
    """Stands for an fp32 tensor. Its upper half is the bf16 working copy, so the two take 4 bytes and not 6."""

    upper: Tensor
    """Rounded to the nearest."""
    remainder: Tensor
    """int16: what is to be added to the bits of `upper`, widened."""
    dtype = torch.float32

    @property
    def shape(self) -> torch.Size:
        return self.upper.shape

    def __getitem__(self, index: Box) -> Tensor:
        return self.upper.detach()[index].float().view(torch.int32).add_(self.remainder[index]).view(torch.float32)

    def __setitem__(self, index: Box, values: Tensor) -> None:
        bits = values.to(self.upper.device, torch.float32).view(torch.int32)
        self.upper.detach().view(torch.int16)[index] = bits + 0x8000 >> 16
        self.remainder[index] = bits.to(torch.int16)


class Rates(NamedTuple):
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    correction: float
    """Of the second moment's bias, as a factor for its root."""
    epsilon: float
    decay: float
    step_size: float


def lean_adamw_step(
    rates: Rates,
    row_keys: Tensor,  # [rows], int32. An element's rounding follows from the sum of its two keys.
    column_keys: Tensor,  # [width]
    *tensors: Tensor,  # Gradients, the two moments, weights, and any remainders: each [rows, width] and contiguous.
) -> None:
    if tensors[0].is_cpu and (kernel := native.library(torch.float32, "lean_adamw")) is not None:
        read = torch.tensor(rates, dtype=torch.float32, device="cpu"), row_keys, column_keys
        native.run(kernel.lean_adamw, *tensors[0].shape, *read, *tensors, *[0] * (5 - len(tensors)))
        return
    length = max(1, CHUNK_ELEMENTS // len(column_keys))
    for keys, *chunks in zip(*(each.split(length) for each in (row_keys, *tensors)), strict=True):
        _reference_step(rates, keys[:, None] + column_keys, *chunks)


def _reference_step(
    rates: Rates, noise: Tensor, gradients: Tensor, means: Tensor, squares: Tensor, weights: Tensor, *remainders: Tensor
) -> None:
    """Each operator rounds once. A fused one could round an element otherwise at the end of a vector."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x2C1B3C6D):
        noise *= multiplier
        noise ^= noise >> 16 & 0xFFFF
    mean = means.float().mul_(rates.beta1).add_(gradients * rates.rest1)
    square = squares.float().mul_(rates.beta2).add_((gradients * gradients).mul_(rates.rest2))
    # Noise below the last kept digit makes the rounding right on average, also for a change of a thousandth.
    for stored, exact, its_noise in ((means, mean, noise), (squares, square, noise >> 16)):
        stored.view(torch.int16).copy_(exact.view(torch.int32) + (its_noise & 0xFFFF) >> 16)
    # MKL's square root can be off by one in its last digit, on some processors.
    root = square.double().sqrt_().float() if square.is_cpu else square.sqrt_()
    change = mean.div_(root.mul_(rates.correction).add_(rates.epsilon)).mul_(rates.step_size)
    whole = SplitMaster(weights, *remainders) if remainders else weights
    whole[()] = whole[()] * rates.decay - change
