"""One of the experts' two linear maps, with its low-rank update if it has one. Each back end brings its own matmul."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Stacks

Matmul = Callable[[Tensor, Tensor], Tensor]
"""Multiplies each row by its expert's matrix in a stack of [experts, in, out]."""
AddGradient = Callable[[MainGrad, Tensor, Tensor], None]
"""Adds `left.T @ right`, over each expert's rows, to that expert's gradient."""


class Projection(NamedTuple):
    stored: Tensor  # [experts, out, in], or [experts, in, out] if transposed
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
            return cls(stack, spec.transposed, a, b, tuple(map(main_grads.get, names)))

        return named("up"), named("down")

    @property
    def inputs(self) -> int:
        return self.stored.shape[1 if self.transposed else 2]

    @property
    def stack(self) -> Tensor:
        """[experts, in, out], as forward multiplies by it."""
        return self.stored if self.transposed else self.stored.mT

    @property
    def backward_stack(self) -> Tensor:
        """[experts, out, in]"""
        return self.stored.mT if self.transposed else self.stored

    def forward(self, matmul: Matmul, inputs: Tensor) -> Tensor:
        outputs = matmul(inputs, self.stack)
        if self.a is None or self.b is None:
            return outputs
        return outputs.add_(matmul(matmul(inputs, self.a.mT), self.b.mT))

    def backward(self, matmul: Matmul, grad_output: Tensor) -> Tensor:
        grad_input = matmul(grad_output, self.backward_stack)
        if self.a is None or self.b is None:
            return grad_input
        return grad_input.add_(matmul(matmul(grad_output, self.b), self.a))

    def add_gradients(self, matmul: Matmul, add: AddGradient, inputs: Tensor, grad_output: Tensor) -> None:
        main_grad, a_grad, b_grad = self.main_grads
        if main_grad is not None:
            add(main_grad, *((inputs, grad_output) if self.transposed else (grad_output, inputs)))
        if a_grad is not None and self.b is not None:
            add(a_grad, matmul(grad_output, self.b), inputs)
        if b_grad is not None and self.a is not None:
            add(b_grad, grad_output, matmul(inputs, self.a.mT))
