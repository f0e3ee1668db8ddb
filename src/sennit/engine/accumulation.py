"""What has built up since the last update: gradients, and the numbers of the batches that made them."""

from enum import Enum, auto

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
    def __init__(self, storage: Storage) -> None:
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

    def before_backward(self) -> None:
        self.refuse_stray()
        self._has_run_backward = True

    def refuse_stray(self) -> None:
        if self.gradients is Gradients.STRAY:
            self._storage.clear_gradients()
            raise OptionError(
                "loss.backward() gives gradients of the wrong scale here, so they are discarded. "
                "Call engine.backward(loss)."
            )
