"""What lies between the experts' two matmuls, with its derivative."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

Pullback = Callable[[torch.Tensor], torch.Tensor]


class Gate(NamedTuple):
    """A gated activation that kernels can fuse. By default it is SwiGLU, on the two halves of the first matmul."""

    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    """With a limit it is gpt-oss's: `g * sigmoid(alpha * g) * (u + 1)`, for a clamped gate g and a clamped u."""


class Activation:
    """Any function of the first matmul that has no parameters. Autograd gives its derivative."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], gate: Gate | None = None) -> None:
        self._function = function
        self.gate = gate

    @staticmethod
    def of(gate: Gate) -> "Activation":
        return GatedSilu() if gate == Gate() else Activation(partial(_clamped_swiglu, gate), gate)

    def __call__(self, preact: torch.Tensor) -> torch.Tensor:
        return self._function(preact)

    def with_pullback(self, preact: torch.Tensor) -> tuple[torch.Tensor, Pullback]:
        with torch.enable_grad():
            leaf = preact.detach().requires_grad_()
            value = self._function(leaf.clone())  # The function may work in place.
        return value.detach(), lambda gradient: torch.autograd.grad(value, leaf, gradient)[0]


class GatedSilu(Activation):
    """silu(gate) * up, on the two halves of the first matmul. Most families use it."""

    def __init__(self) -> None:
        super().__init__(_gated_silu, Gate())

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


def _clamped_swiglu(settings: Gate, preact: torch.Tensor) -> torch.Tensor:
    assert settings.limit is not None
    gate, up = (preact[..., ::2], preact[..., 1::2]) if settings.interleaved else preact.chunk(2, dim=-1)
    gate = gate.clamp(max=settings.limit)
    return (up.clamp(-settings.limit, settings.limit) + 1) * (gate * torch.sigmoid(gate * settings.alpha))


def recognise(function: Callable[[torch.Tensor], torch.Tensor], width: int, owner: object = None) -> Activation:
    """Chooses by what `function` computes, over a range wide enough to meet any clamp.

    `owner` is the experts' module, whose attributes suggest the constants to try.
    """
    sample = torch.randn(12, width, generator=torch.Generator().manual_seed(0), device="cpu")
    sample *= torch.logspace(-2, 9, 12, device="cpu")[:, None]
    value = function(sample.clone())
    gates = [Gate()]
    alpha = getattr(owner, "alpha", None)
    limit = getattr(owner, "limit", None)
    if isinstance(alpha, int | float) and isinstance(limit, int | float):
        gates += [Gate(interleaved, float(alpha), float(limit)) for interleaved in (True, False)]
    for activation in map(Activation.of, gates):
        if 2 * value.shape[-1] == width and torch.equal(value, activation(sample)):
            return activation
    return Activation(lambda preact: function(preact if torch.is_grad_enabled() else preact.clone()))
