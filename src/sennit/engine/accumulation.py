"""What has built up since the last update: gradients, and the numbers of the batches that made them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import torch

from sennit.core.world import World
from sennit.engine.metrics import StepMetrics
from sennit.engine.report import Report
from sennit.errors import OptionError
from sennit.parallel.zero.apply import Storage


class Gradients(Enum):
    NONE = auto()
    PENDING = auto()
    """The engine has run backward, and the next update will use them."""
    STRAY = auto()
    """A backward has run that the engine did not start, so they have the wrong scale."""


class Accumulation:
    def __init__(self, storage: Storage, world: World) -> None:
        self._world = world
        self._storage = storage
        self.reset()

    def reset(self) -> None:
        """For when the gradients have been cleared."""
        self._has_run_backward = False
        self.report: Report | None = None
        """Of the batches whose numbers have been all-reduced already."""
        self.by_hand: StepMetrics | None = None
        """Of a hand-written loop's passes."""

    @property
    def gradients(self) -> Gradients:
        if self._has_run_backward:
            return Gradients.PENDING
        return Gradients.STRAY if any(store.used for store in self._storage.trainable) else Gradients.NONE

    @contextmanager
    def running_backward(self) -> Iterator[None]:
        """If the first batch since an update fails, its partial gradients go, so that the model can still be saved."""
        self.refuse_stray()
        is_first = not self._has_run_backward
        self._has_run_backward = True
        try:
            yield
        except BaseException:
            if is_first:
                self.discard()
            raise

    def refuse_stray(self) -> None:
        """A collective, unless gradients are pending. A backward may have reached only some ranks' weights."""
        if self._has_run_backward:
            return
        if self._world.control.all_reduce(torch.tensor([int(self.gradients is Gradients.STRAY)])).item():
            self.discard()
            raise OptionError(
                "loss.backward() gives gradients of the wrong scale here, so they are discarded. "
                "Call engine.backward(loss)."
            )

    def discard(self) -> None:
        self._storage.clear_gradients()
        self.reset()
