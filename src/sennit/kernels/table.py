"""The table of kernels: which code runs each operation of a model.

An `Operation` is one kind of work at one model's widths, such as "RMS norm of width 2,048 in bf16". It lists the
`Candidate`s that could do the work, and knows how to try one against a plain reference. Code that needs the work done
asks the engine's `KernelTable` for a `Kernel`, and calls its `implementation`. Until `selection/` has chosen, that is
the operation's plainest candidate, which is also the one that a CPU runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

TRIAL_TOKENS = 4096
"""The tokens in the pass that a candidate is timed on."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        return cls(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))

    @property
    def runs_triton(self) -> bool:
        return self.capability >= (8, 0) and find_spec("triton") is not None


@dataclass(frozen=True)
class Candidate:
    name: str
    source: Literal["triton", "library", "inductor", "torch"]
    """Whose kernels it runs. With "torch" they are PyTorch's operators alone."""
    load: Callable[[], Any] = field(compare=False)
    """Gives the implementation. Optional packages, Triton among them, are imported only then."""


class Case(NamedTuple):
    """Some inputs of an operation."""

    name: str
    run: Callable[[Any, torch.dtype], Sequence[Tensor]]
    """Runs an implementation forward and backward, in the given type, and returns its outputs and gradients."""


@dataclass(frozen=True)
class Operation(ABC):
    """A subclass adds the widths as fields. They are plain values, since a trial runs in another process."""

    name: ClassVar[str]
    is_exact: ClassVar[bool] = False
    """Whether a candidate must give the reference's bits. Otherwise it may differ by the rounding of `dtype`."""
    dtype: torch.dtype

    @abstractmethod
    def plain(self) -> Candidate:
        """The candidate that runs on any device."""

    @abstractmethod
    def faster(self, gpu: Gpu) -> list[Candidate]:
        """The others that apply. Of each source, the one that is most likely the fastest comes first."""

    @abstractmethod
    def cases(self, device: torch.device) -> Iterator[Case]:
        """The first has the usual sizes, and is timed. The others are awkward."""

    def reference(self) -> Any:
        """The implementation that a trial takes for right. It is run in fp32."""
        return self.plain().load()

    def candidates(self, gpu: Gpu) -> list[Candidate]:
        return [*self.faster(gpu), self.plain()]

    def __str__(self) -> str:
        settings = [
            name if value is True else f"{name}={str(value).removeprefix('torch.')}"
            for name, value in vars(self).items()
            if value
        ]
        return f"{self.name} ({', '.join(settings)})"


class Kernel:
    """What runs one operation. All the layers that have that operation share it."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.take(operation.plain())

    def take(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.implementation = candidate.load()


class KernelTable:
    """One engine's kernels."""

    def __init__(self) -> None:
        self.kernels: dict[Operation, Kernel] = {}

    def kernel_for(self, operation: Operation) -> Kernel:
        if operation not in self.kernels:
            self.kernels[operation] = Kernel(operation)
        return self.kernels[operation]


def random_values(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Gives a function that draws a normal tensor of a shape. `dtype` holds its values exactly, as fp32 does."""
    generator = torch.Generator(device if torch.backends.cuda.is_built() else "cpu").manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator, device=device) * scale).to(dtype)

    return draw


def as_leaf(values: Tensor, dtype: torch.dtype, trains: bool = True) -> Tensor:
    """An input of one run of a case. It is no copy if it has the type already, so it costs a timing nothing."""
    return values.detach().to(dtype).requires_grad_(trains)
