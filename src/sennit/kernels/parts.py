"""What the expert kernel works on: stacked weights, an activation, and somewhere to put gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sennit.kernels.products import add_product

Pullback = Callable[[torch.Tensor], torch.Tensor]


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


class Activation:
    """Any function of the first product that has no parameters. Autograd gives its derivative."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function

    def __call__(self, first: torch.Tensor) -> torch.Tensor:
        return self._function(first)

    def with_pullback(self, first: torch.Tensor) -> tuple[torch.Tensor, Pullback]:
        with torch.enable_grad():
            leaf = first.detach().requires_grad_()
            value = self._function(leaf.clone())  # The function may work in place.
        return value.detach(), lambda gradient: torch.autograd.grad(value, leaf, gradient)[0]


class GatedSilu(Activation):
    """silu(gate) * up, on the two halves of the first product. Most families use it."""

    def __init__(self) -> None:
        super().__init__(_gated_silu)

    def with_pullback(self, first: torch.Tensor) -> tuple[torch.Tensor, Pullback]:
        gate, up = first.chunk(2, dim=-1)
        opened = F.silu(gate)

        def pullback(gradient: torch.Tensor) -> torch.Tensor:
            result = torch.empty_like(first)
            to_gate, to_up = result.chunk(2, dim=-1)
            torch.mul(gradient, opened, out=to_up)
            torch.ops.aten.silu_backward.grad_input(gradient * up, gate, grad_input=to_gate)
            return result

        return opened * up, pullback


def _gated_silu(first: torch.Tensor) -> torch.Tensor:
    gate, up = first.chunk(2, dim=-1)
    return F.silu(gate) * up


def recognise(function: Callable[[torch.Tensor], torch.Tensor], width: int) -> Activation:
    """Chooses by what `function` computes, over a range wide enough to meet any clamp."""
    sample = torch.randn(12, width, generator=torch.Generator().manual_seed(0), device="cpu")
    sample *= torch.logspace(-2, 9, 12, device="cpu")[:, None]
    value = function(sample.clone())
    if 2 * value.shape[-1] == width and torch.equal(value, _gated_silu(sample)):
        return GatedSilu()
    return Activation(lambda first: function(first if torch.is_grad_enabled() else first.clone()))


class GradientSink:
    """A buffer that a stacked weight's gradient is written straight into.

    It outlives the step and is never zeroed: the first backward overwrites it, and later ones add.
    """

    def __init__(self, like: torch.Tensor) -> None:
        self._like = like
        self._buffer: torch.Tensor | None = None
        self._written: set[int] = set()
        self.used = False
        self.deferred: list[Callable[[], None]] | None = None
        """While this is a list, products are queued here for the caller to run later."""

    @property
    def buffer(self) -> torch.Tensor:
        if self._buffer is None:
            self._buffer = torch.empty_like(self._like, requires_grad=False)
        return self._buffer

    def submit(self, work: Callable[[], None]) -> None:
        self.used = True
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def add_product(self, expert: int, left: torch.Tensor, right: torch.Tensor) -> None:
        self.submit(partial(self._add_product, expert, left, right))

    def _add_product(self, expert: int, left: torch.Tensor, right: torch.Tensor) -> None:
        add_product(self.buffer[expert], left, right, overwrite=expert not in self._written)
        self._written.add(expert)

    def add(self, expert: int, value: torch.Tensor) -> None:
        (torch.Tensor.add_ if expert in self._written else torch.Tensor.copy_)(self.buffer[expert], value)
        self._written.add(expert)

    def add_all(self, value: torch.Tensor) -> None:
        if self._written:
            self.total().add_(value)
        elif self._buffer is None and value.dtype == self._like.dtype:
            self._buffer = value.contiguous()
        else:
            self.buffer.copy_(value)
        self._written.update(range(len(value)))

    def total(self) -> torch.Tensor:
        """The sum so far. An expert that has had no token gets exact zeros."""
        for expert in set(range(len(self.buffer))) - self._written:
            self.buffer[expert].zero_()
            self._written.add(expert)
        return self.buffer

    def reset(self) -> None:
        self._written.clear()
        self.used = False


@dataclass(frozen=True)
class Recipe:
    """All that the kernel needs besides tensors."""

    activation: Activation
    transposed: bool = False
    sinks: tuple[GradientSink | None, ...] = ()
    """In the order of `Stacks`. A weight with none gets its gradient through autograd."""
    kernels: str = "torch"
    """Whose kernels run between the grouped products: "torch" or "triton"."""

    def as_right_operand(self, stack: torch.Tensor) -> torch.Tensor:
        """[experts, in, out]"""
        return stack if self.transposed else stack.mT


class Routes(NamedTuple):
    """The (token, choice) slots that go to experts here, sorted by expert."""

    slots: torch.Tensor  # [routed], places in the flattened [tokens, k]
    tokens: torch.Tensor  # [routed]
    experts: torch.Tensor  # [routed]
    ends: torch.Tensor  # [experts], where each expert's slots end
    k: int

    @classmethod
    def sort(cls, choices: torch.Tensor, experts: int, routed: int | None = None) -> "Routes":
        """`choices` is [tokens, k]. A choice of `experts` or more is for no expert here."""
        chosen, slots = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(chosen, torch.arange(1, experts + 1, device=chosen.device), out_int32=True)
        slots, chosen = slots[:routed], chosen[:routed]
        return cls(slots, slots // choices.shape[1], chosen, ends, choices.shape[1])
