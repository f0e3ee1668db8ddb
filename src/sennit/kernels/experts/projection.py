"""One of the experts' two linear maps, with its low-rank update if it has one. Each path brings its own product."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Stacks

Times = Callable[[Tensor, Tensor], Tensor]
"""Multiplies each row by its expert's matrix in a stack of [experts, in, out]."""
AddProduct = Callable[[MainGrad, Tensor, Tensor], None]
"""Adds `left.T @ right`, over each expert's rows, to that expert's gradient."""


class Projection(NamedTuple):
    stack: Tensor  # [experts, in, out]
    transposed: bool
    a: Tensor | None  # [experts, rank, in]
    b: Tensor | None  # [experts, out, rank]
    main_grads: tuple[MainGrad | None, ...]
    """Of the stack, `a` and `b`."""

    @classmethod
    def both(cls, stacks: Stacks, spec: ExpertsSpec) -> tuple["Projection", "Projection"]:
        main_grads = dict(zip(Stacks._fields, spec.main_grads, strict=False))

        def named(name: str) -> "Projection":
            names = name, f"{name}_a", f"{name}_b"
            stack, a, b = (getattr(stacks, each) for each in names)
            return cls(spec.as_right_operand(stack), spec.transposed, a, b, tuple(map(main_grads.get, names)))

        return named("up"), named("down")

    def forward(self, times: Times, inputs: Tensor) -> Tensor:
        outputs = times(inputs, self.stack)
        if self.a is None or self.b is None:
            return outputs
        return outputs.add_(times(times(inputs, self.a.mT), self.b.mT))

    def backward(self, times: Times, grad_output: Tensor) -> Tensor:
        grad_input = times(grad_output, self.stack.mT)
        if self.a is None or self.b is None:
            return grad_input
        return grad_input.add_(times(times(grad_output, self.b), self.a))

    def add_gradients(self, times: Times, add: AddProduct, inputs: Tensor, grad_output: Tensor) -> None:
        main_grad, a_grad, b_grad = self.main_grads
        if main_grad is not None:
            add(main_grad, *((inputs, grad_output) if self.transposed else (grad_output, inputs)))
        if a_grad is not None and self.b is not None:
            add(a_grad, times(grad_output, self.b), inputs)
        if b_grad is not None and self.a is not None:
            add(b_grad, grad_output, times(inputs, self.a.mT))
