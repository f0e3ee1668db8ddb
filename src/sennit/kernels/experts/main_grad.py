"""The main gradient: an fp32 sum that the expert kernel writes into, without a detour through autograd."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from sennit.kernels.matmul import add_matmul


class MainGrad:
    """A buffer that a stacked weight's gradient is written straight into.

    It outlives the step and is never zeroed: the first backward overwrites it, and later ones add.
    """

    def __init__(self, like: torch.Tensor, dtype: torch.dtype | None = None) -> None:
        self._like = like
        self._dtype = dtype or like.dtype
        self._buffer: torch.Tensor | None = None
        self._written: set[int] = set()
        self.used = False
        self.deferred: list[Callable[[], None]] | None = None
        """While this is a list, matmuls are queued here for the caller to run later."""

    @property
    def buffer(self) -> torch.Tensor:
        if self._buffer is None:
            self._buffer = torch.empty_like(self._like, dtype=self._dtype, requires_grad=False)
        return self._buffer

    def submit(self, work: Callable[[], None]) -> None:
        self.used = True
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def add_matmul(self, expert: int, left: torch.Tensor, right: torch.Tensor) -> None:
        self.submit(partial(self._add_matmul, expert, left, right))

    def _add_matmul(self, expert: int, left: torch.Tensor, right: torch.Tensor) -> None:
        add_matmul(self.buffer[expert], left, right, overwrite=expert not in self._written)
        self._written.add(expert)

    def add(self, expert: int, value: torch.Tensor) -> None:
        (torch.Tensor.add_ if expert in self._written else torch.Tensor.copy_)(self.buffer[expert], value)
        self._written.add(expert)

    def add_all(self, value: torch.Tensor) -> None:
        if self._written:
            self.total().add_(value)
        elif self._buffer is None and value.dtype == self._dtype:
            self._buffer = value.contiguous()
        else:
            self.buffer.copy_(value)
        self._written.update(range(len(value)))

    def claim_all(self) -> tuple[torch.Tensor, bool]:
        """The buffer, for a kernel that writes every expert's part, and whether it must overwrite instead of add."""
        if self._written:
            return self.total(), False
        self._written.update(range(len(self.buffer)))
        return self.buffer, True

    def total(self) -> torch.Tensor:
        """The sum so far. An expert that has had no token gets exact zeros."""
        for expert in set(range(len(self.buffer))) - self._written:
            self.buffer[expert].zero_()
            self._written.add(expert)
        return self.buffer

    def reset(self) -> None:
        self._written.clear()
        self.used = False


class Postponed:
    """The weight gradients of one backward of the kernel, put off until the caller has time for them."""

    def __init__(self, main_grads: Sequence[MainGrad]) -> None:
        self.main_grads = main_grads
        self._queues: dict[MainGrad, list[Callable[[], None]]] = {}

    def begin(self, *_: object) -> None:
        # One that has a queue is being put off for longer by another, such as the zero-bubble schedule.
        for main_grad in (each for each in self.main_grads if each.deferred is None):
            main_grad.deferred = self._queues[main_grad] = []

    def end(self) -> Callable[[], None]:
        """Stops putting matmuls off, and returns what runs those that were."""
        matmuls = [pending for queue in self._queues.values() for pending in queue]
        for main_grad in self._queues:
            main_grad.deferred = None
        self._queues = {}

        @torch.no_grad()
        def run() -> None:
            while matmuls:
                matmuls.pop(0)()

        return run

    def run(self) -> None:
        self.end()()
