"""What the trainer asks of an objective, in the order in which it asks. The answers here are those of plain tuning."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from sennit.core.world import World
from sennit.data.cache import Target
from sennit.data.mix import Mix
from sennit.engine.engine import Engine
from sennit.train.batches import BatchSource, CorpusBatches
from sennit.train.folder import RunFolder
from sennit.train.resume import Position
from sennit.train.settings import Settings

FULL_RATE = 2e-5
FROM_SCRATCH_RATE = 3e-4
LORA_RATE = 2e-4
"""docs/performance.md has the measurements behind the rates."""
LONG_RUN_STEPS = 800
MOST_BOOST = 10


class Objective:
    own_options: tuple[str, ...] = ()
    """The fields of `Settings` that only this objective reads. Those that change the result also go into `RECIPE`."""
    rows_per_example = 1
    """The rows that one sequence of `--batch` gives. They always share a pass."""
    reference_passes = 0
    """For the plan: forward passes over each row beside those that train."""
    recomputes_logits = False
    """For the plan: whether backward runs the head again."""
    shown_metrics: tuple[str, ...] = ("loss",)
    """The held-out metrics that are printed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        """Kept up to date. The rate and the optimizer may be None until `loss_keywords`."""

    def fit_target(self, target: Target) -> Target:
        """What the data's tokens have to fit. Any other model that the objective needs is opened here."""
        return target

    def identity(self, world: World) -> dict[str, str]:
        """A collective. What a resume must find unchanged, beside the model, the data and the options."""
        return {}

    def default_rate(self, is_adapter: bool, steps: int) -> float:
        if is_adapter and not self.settings.trainable:
            # An adapter starts from zero, and in a short run has few steps to grow in.
            return LORA_RATE * min(MOST_BOOST, max(1, math.sqrt(LONG_RUN_STEPS / steps)))
        return FROM_SCRATCH_RATE if self.settings.from_scratch else FULL_RATE

    def other_parameters(self) -> int:
        """For the plan: those of other models that the ranks hold."""
        return 0

    def loss_keywords(self, model: nn.Module, layout: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that give `parallelize` this objective's loss. `layout` has its other keywords."""
        return {}

    def batch_source(
        self, corpus: Mix, batch_size: int, engine: Engine, start: Position, folder: RunFolder
    ) -> BatchSource:
        """A collective. No checkpoint is loaded yet, so `engine` has the weights that the run first started from."""
        return CorpusBatches(corpus, batch_size)

    def held_out_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """From the means of the loss, and of the sums that it reports."""
        return means
