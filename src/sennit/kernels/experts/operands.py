"""What the expert kernel works on: stacked weights, their settings, and the tokens' routes."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from sennit.kernels.dequantize.formats import QuantFormat, QuantizedStack
from sennit.kernels.experts.activation import Activation
from sennit.kernels.experts.main_grad import MainGrad


class Stacks(NamedTuple):
    up: torch.Tensor  # [experts, first, hidden], or [experts, hidden, first] if transposed
    down: torch.Tensor  # [experts, hidden, width], or [experts, width, hidden] if transposed
    up_bias: torch.Tensor | None = None  # [experts, first]
    down_bias: torch.Tensor | None = None  # [experts, hidden]
    # The factors of low-rank updates. They are never transposed.
    up_a: torch.Tensor | None = None  # [experts, rank, hidden]
    up_b: torch.Tensor | None = None  # [experts, first, rank]
    down_a: torch.Tensor | None = None  # [experts, rank, width]
    down_b: torch.Tensor | None = None  # [experts, hidden, rank]


@dataclass(frozen=True)
class ExpertsSpec:
    """All that the kernel needs besides tensors."""

    activation: Activation
    transposed: bool = False
    main_grads: tuple[MainGrad | None, ...] = ()
    """In the order of `Stacks`. A weight with none gets its gradient through autograd."""
    needs_output: bool = True
    """False in a run that only makes again what backward reads. The output then has no values."""
    needs_grad_input: bool = True
    quant_formats: tuple[QuantFormat | None, ...] = ()
    """Of the two stacks. One that is quantized comes as its bytes."""
    dtype: torch.dtype | None = None
    """The type to compute in. By default it is the first stack's."""

    def stacks(self, weights: Any, dtype: torch.dtype) -> Stacks:
        """The back ends get a quantized stack as a `QuantizedStack`."""
        pairs = zip_longest(weights, self.quant_formats)
        return Stacks(*(QuantizedStack(each, how, dtype) if how else each for each, how in pairs))  # type: ignore[arg-type]

    def as_right_operand(self, stack: torch.Tensor) -> torch.Tensor:
        """[experts, in, out]"""
        return stack if self.transposed else stack.mT


class Choices(NamedTuple):
    top_k_index: torch.Tensor  # [tokens, k]; the number of experts or more means no expert
    top_k_weights: torch.Tensor  # [tokens, k]
    routed: int | None
    """How many name an expert here, if the host knows it."""


def sort_keys(top_k_index: torch.Tensor, experts: int) -> torch.Tensor:
    """The choices in a row. A GPU sorts by radix, so narrow keys take fewer passes."""
    if top_k_index.is_cpu or top_k_index.dtype == torch.int16 or experts >= 2**15:
        return top_k_index.flatten()
    return top_k_index.clamp(max=experts).to(torch.int16).flatten()


class Routes(NamedTuple):
    """The (token, choice) slots that go to experts here, sorted by expert."""

    slots: torch.Tensor  # [routed], places in the flattened [tokens, k]
    tokens: torch.Tensor  # [routed]
    experts: torch.Tensor  # [routed]
    ends: torch.Tensor  # [experts], where each expert's slots end
    k: int

    @classmethod
    def sort(cls, top_k_index: torch.Tensor, experts: int, routed: int | None = None) -> "Routes":
        """`top_k_index` is [tokens, k]. A choice of `experts` or more is for no expert here."""
        chosen, slots = sort_keys(top_k_index, experts).sort(stable=True)
        chosen = chosen.long()
        ends = torch.searchsorted(chosen, torch.arange(1, experts + 1, device=chosen.device), out_int32=True)
        slots = slots[:routed]
        chosen = chosen[:routed]
        return cls(slots, slots // top_k_index.shape[1], chosen, ends, top_k_index.shape[1])
