"""What the trainer asks of an objective, in the order in which it asks. The answers here are those of plain tuning."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from textwrap import indent
from typing import Any

from torch import nn

from sennit.core.world import World
from sennit.data.mix import prepare
from sennit.data.summary import marked, rows_of, summary
from sennit.data.target import Target
from sennit.data.workers import Team
from sennit.errors import DataError
from sennit.train.batches import BatchSource, CorpusBatches, RunParts, TrainingData
from sennit.train.model import open_trainable_model
from sennit.train.settings import Job
from sennit.train.shard_batches import ShardBatches

FULL_RATE = 2e-5
FROM_SCRATCH_RATE = 3e-4
LORA_RATE = 2e-4
"""docs/performance.md has the measurements behind the rates."""
LONG_RUN_STEPS = 800
MOST_BOOST = 10


class Objective:
    rows_per_example = 1
    """The rows that one sequence of `--batch` gives. They always share a pass."""
    generations = 1
    """The samples that one prompt of `--batch` gives. They need not share a pass."""
    sampled_rows = 0
    """For the plan: the rows that a rank generates at once, if the ranks generate."""
    reference_passes = 0
    """For the plan: forward passes over each row beside those that train."""
    recomputes_logits = False
    """For the plan: whether backward runs the head again."""
    shown_metrics: tuple[str, ...] = ("loss",)
    """The held-out metrics that are printed. The first is also shown for each step."""
    max_loss: float | None = None
    """At which the run stops, where --max-loss is not given. By default it follows from the first loss."""

    def __init__(self, job: Job) -> None:
        self.settings = job.settings
        """Kept up to date. The rate and the optimizer may be None until `loss_keywords`."""
        self.data_options = job.data

    def open_model(self, is_resumed: bool) -> Any:
        """With no weights read yet, and no new adapters."""
        return open_trainable_model(self.settings, is_resumed)

    def language_model(self, stock: Any) -> Any:
        """The causal model whose trials say how rows may be padded and packed."""
        return stock

    def fit_target(self, target: Target) -> Target:
        """What the data's tokens have to fit. Any other model that the objective needs is opened here."""
        return target

    def open_data(self, model: Any, target: Target, world: World, cleanup: ExitStack) -> TrainingData:
        """A collective. `model` has its adapters by now."""
        team = Team(world.rank, world.size, world.control.handle.get_group_store() if world.size > 1 else None)
        with world.together(), team.waiting_for_all():
            self.corpus = prepare(self.settings.data, target, self.data_options, self.settings.seed, team)
        measured = tuple(part.corpus.fingerprint for part in self.corpus.parts if not part.weight)
        if len(set(world.gather_objects(measured))) > 1:
            raise DataError(
                "The machines have different data to measure the held-out loss on. Give all the same files."
            )
        return self.corpus

    def describe_data(self) -> tuple[str, str]:
        """On rank 0: the figures, and an example with its heading."""
        row = next(rows_of(self.corpus.parts[0].corpus, self.corpus.target.tokenizer))
        example = indent(marked(row, longest_run=300), "    ")
        return summary(self.corpus), f"A row, with the learned tokens in ⟦ ⟧:\n{example}"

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

    def batch_source(self, parts: RunParts) -> BatchSource:
        """A collective."""
        if self.corpus.is_large:
            return ShardBatches(self.corpus, self.settings.batch_size, parts)
        return CorpusBatches(self.corpus, self.settings.batch_size)

    def held_out_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """From the means of the loss, and of the sums that it reports."""
        return means
