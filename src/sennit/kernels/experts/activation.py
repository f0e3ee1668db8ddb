"""What lies between the experts' two products, with its derivative."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Pullback = Callable[[torch.Tensor], torch.Tensor]


class Activation:
    """Any function of the first product that has no parameters. Autograd gives its derivative."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function

    def __call__(self, preact: torch.Tensor) -> torch.Tensor:
        return self._function(preact)

    def with_pullback(self, preact: torch.Tensor) -> tuple[torch.Tensor, Pullback]:
        with torch.enable_grad():
            leaf = preact.detach().requires_grad_()
            value = self._function(leaf.clone())  # The function may work in place.
        return value.detach(), lambda gradient: torch.autograd.grad(value, leaf, gradient)[0]


class GatedSilu(Activation):
    """silu(gate) * up, on the two halves of the first product. Most families use it."""

    def __init__(self) -> None:
        super().__init__(_gated_silu)

    def with_pullback(self, preact: torch.Tensor) -> tuple[torch.Tensor, Pullback]:
        gate, up = preact.chunk(2, dim=-1)
        opened = F.silu(gate)

        def pullback(gradient: torch.Tensor) -> torch.Tensor:
            result = torch.empty_like(preact)
            grad_gate, grad_up = result.chunk(2, dim=-1)
            torch.mul(gradient, opened, out=grad_up)
            torch.ops.aten.silu_backward.grad_input(gradient * up, gate, grad_input=grad_gate)
            return result

        return opened * up, pullback


def _gated_silu(preact: torch.Tensor) -> torch.Tensor:
    gate, up = preact.chunk(2, dim=-1)
    return F.silu(gate) * up


def recognise(function: Callable[[torch.Tensor], torch.Tensor], width: int) -> Activation:
    """Chooses by what `function` computes, over a range wide enough to meet any clamp."""
    sample = torch.randn(12, width, generator=torch.Generator().manual_seed(0), device="cpu")
    sample *= torch.logspace(-2, 9, 12, device="cpu")[:, None]
    value = function(sample.clone())
    if 2 * value.shape[-1] == width and torch.equal(value, _gated_silu(sample)):
        return GatedSilu()
    return Activation(lambda preact: function(preact if torch.is_grad_enabled() else preact.clone()))
