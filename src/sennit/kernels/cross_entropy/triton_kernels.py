"""A chunk's softmax in two kernels: one reads the logits, and one writes their gradient over them.

PyTorch's operators take seven passes over an fp32 copy. The two are apart because, under tensor parallelism, the ranks
must exchange their statistics in between.
"""

from dataclasses import astuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sennit.kernels.cross_entropy.softmax import Softmax
from sennit.kernels.triton_rows import WITH_FMA

COLUMNS = 4096
SETTINGS = {"num_warps": 8} | WITH_FMA


class TritonSoftmax(Softmax):
    chunk_factor = 2

    def statistics(self) -> tuple[Tensor, Tensor]:
        tokens, width = self.raw_logits.shape
        top, mass = (self.raw_logits.new_empty(tokens, 1, dtype=torch.float32) for _ in range(2))
        _statistics[(tokens,)](self.raw_logits, self.bias, top, mass, *self._constants(), width, COLUMNS, **SETTINGS)
        return top, mass

    def errors(self, top: Tensor, mass: Tensor, weights: Tensor, labels: Tensor, label_weights: Tensor) -> Tensor:
        tokens, width = self.raw_logits.shape
        by_token = (each.contiguous() for each in (top, weights / mass, labels, label_weights))
        launch = _errors[(tokens, triton.cdiv(width, COLUMNS))]
        # The logits are passed as source and as target, though they are one tensor.
        launch(self.raw_logits, self.raw_logits, self.bias, *by_token, *self._constants(), width, COLUMNS, **SETTINGS)
        return self.raw_logits

    def _constants(self) -> tuple[float, float | None]:
        return astuple(self.transform)


@triton.jit
def _load_logits(
    row: tl.tensor, bias: tl.tensor, columns: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In fp32, with minus infinity past the end. Also gives the slope of any softcap."""
    logits = tl.load(row + columns, columns < WIDTH, 0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)
    logits *= SCALE
    slope = tl.full(logits.shape, 1, tl.float32)
    if SOFTCAP is not None:
        tanh = 2 * tl.sigmoid(2 * logits) - 1
        slope = 1 - tanh * tanh
        logits = tanh * SOFTCAP
    return tl.where(columns < WIDTH, logits, float("-inf")), slope


@triton.jit
def _statistics(
    raw_logits: tl.tensor,  # [tokens, WIDTH]
    bias: tl.tensor,  # [WIDTH], or None
    tops: tl.tensor,  # [tokens]
    masses: tl.tensor,  # [tokens]
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    # Finite, so that a first run of logits that are all minus infinity gives no NaN.
    top = tl.full((), -3e38, tl.float32)
    mass = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        logits, _ = _load_logits(raw_logits + token * WIDTH, bias, start + tl.arange(0, COLUMNS), SCALE, SOFTCAP, WIDTH)
        higher = tl.maximum(top, tl.max(logits, 0))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher), 0)
        top = higher
    tl.store(tops + token, top)
    tl.store(masses + token, mass)


@triton.jit(do_not_specialize_on_alignment=["tops", "factors", "labels", "label_weights"])
def _errors(
    raw_logits: tl.tensor,  # [tokens, WIDTH]
    errors: tl.tensor,
    bias: tl.tensor,
    tops: tl.tensor,  # [tokens], as are the next three
    factors: tl.tensor,
    labels: tl.tensor,
    label_weights: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logits, slope = _load_logits(raw_logits + token * WIDTH, bias, columns, SCALE, SOFTCAP, WIDTH)
    error = tl.exp(logits - tl.load(tops + token)) * tl.load(factors + token)
    error -= tl.where(columns == tl.load(labels + token), tl.load(label_weights + token), 0)
    tl.store(errors + token * WIDTH + columns, error * slope, columns < WIDTH)
