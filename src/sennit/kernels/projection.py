"""One of the experts' two linear maps, with its low-rank update if it has one. Each path brings its own product."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sennit.kernels.parts import GradientSink, Recipe, Stacks

Times = Callable[[Tensor, Tensor], Tensor]
"""Multiplies each row by its expert's matrix in a stack of [experts, in, out]."""
AddProduct = Callable[[GradientSink, Tensor, Tensor], None]
"""Adds `left.T @ right`, over each expert's rows, to that expert's gradient."""


class Projection(NamedTuple):
    stack: Tensor  # [experts, in, out]
    transposed: bool
    a: Tensor | None  # [experts, rank, in]
    b: Tensor | None  # [experts, out, rank]
    sinks: tuple[GradientSink | None, ...]
    """Of the stack, `a` and `b`."""

    @classmethod
    def both(cls, stacks: Stacks, recipe: Recipe) -> tuple["Projection", "Projection"]:
        sinks = dict(zip(Stacks._fields, recipe.sinks, strict=False))

        def named(name: str) -> "Projection":
            names = name, f"{name}_a", f"{name}_b"
            stack, a, b = (getattr(stacks, each) for each in names)
            return cls(recipe.as_right_operand(stack), recipe.transposed, a, b, tuple(map(sinks.get, names)))

        return named("up"), named("down")

    def forward(self, times: Times, inputs: Tensor) -> Tensor:
        outputs = times(inputs, self.stack)
        if self.a is None or self.b is None:
            return outputs
        return outputs.add_(times(times(inputs, self.a.mT), self.b.mT))

    def backward(self, times: Times, to_outputs: Tensor) -> Tensor:
        to_inputs = times(to_outputs, self.stack.mT)
        if self.a is None or self.b is None:
            return to_inputs
        return to_inputs.add_(times(times(to_outputs, self.b), self.a))

    def add_gradients(self, times: Times, add: AddProduct, inputs: Tensor, to_outputs: Tensor) -> None:
        sink, a_sink, b_sink = self.sinks
        if sink is not None:
            add(sink, *((inputs, to_outputs) if self.transposed else (to_outputs, inputs)))
        if a_sink is not None and self.b is not None:
            add(a_sink, times(to_outputs, self.b), inputs)
        if b_sink is not None and self.a is not None:
            add(b_sink, to_outputs, times(inputs, self.a.mT))
