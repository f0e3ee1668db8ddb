"""Scores a model's experts on data, and measures the held-out loss of the models that keep the best.

An expert's REAP score (Lasby et al., arXiv 2510.13999) is the mean, over the tokens that chose it, of its routing
weight times the norm of its output. It is a mean and not a sum, so a rare expert that matters to its tokens stays.

One model is laid out at a time: first the whole one, and then each smaller one in its place.
"""

import gc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit.core.world import World
from sennit.data.mix import Batch, Mix, prepare
from sennit.engine import parallelize
from sennit.engine.engine import Engine
from sennit.errors import DataError, ModelError, OptionError
from sennit.pruning.settings import LAYOUT_OPTIONS, PruneJob, ScoreName
from sennit.pruning.source import PrunableModel
from sennit.pruning.tensors import Kept
from sennit.train.settings import DEFAULT_BATCH
from sennit.train.target import open_target

HELD_OUT = 0.1
"""The share of the data that is held out, if the user has named none."""


class Scores(NamedTuple):
    reap: Tensor  # [MoE layers, experts]
    frequency: Tensor  # [MoE layers, experts]: the tokens that chose each


class Pruner:
    """Every rank makes the same calls, and gets the same results."""

    def __init__(self, job: PruneJob, prunable: PrunableModel, world: World) -> None:
        self._job = job
        self._prunable = prunable
        self._world = world
        self._rows = job.settings.batch or max(DEFAULT_BATCH, world.size)
        with world.together():
            self._corpus = self._read_data()
        self.sequences = min(job.settings.sequences, self._corpus.sequences)
        """Those that the experts are scored on."""

    def measure_whole(self) -> tuple[Scores, float]:
        """The whole model's scores, and its held-out loss."""
        engine = self._lay_out(self._prunable.open_whole())
        sums = torch.zeros(len(self._prunable.layers), self._prunable.router.experts, dtype=torch.float64)
        counts = torch.zeros_like(sums)
        for start in range(0, self.sequences, self._rows):
            batch = self._corpus.batch(start, min(self._rows, self.sequences - start))
            report, saliency = engine.rank_state.saliency(batch)
            sums += saliency.view_as(sums)
            counts += torch.tensor(report.tokens_per_expert)
        if not sums.isfinite().all():
            raise ModelError(
                f"The experts of {self._job.settings.model} give NaN or infinity on this data, and cannot be scored. "
                "Check its weights, or try --precision fp32."
            )
        return Scores(sums / counts.clamp(min=1), counts), self._held_out_loss(engine)

    def choose(self, scores: Scores, name: ScoreName, keep: int) -> Kept:
        if name == "random":
            ranking = torch.rand(scores.reap.shape, generator=torch.Generator().manual_seed(self._job.settings.seed))
        else:
            ranking = getattr(scores, name)
        return [self._prunable.router.best(layer, keep) for layer in ranking.tolist()]

    def loss_of(self, model: Any) -> float:
        """The held-out loss of an opened model with the same tokenizer."""
        return self._held_out_loss(self._lay_out(model))

    def _read_data(self) -> Mix:
        settings = self._job.settings
        options = self._job.data
        target = open_target(
            self._prunable.model,
            settings.model,
            self._prunable.source.hub.get("revision"),
            settings.trust_remote_code,
            options.chat_template,
            settings.seq_len,
        )
        corpus = prepare(settings.data, target, options, settings.seed)
        if not corpus.has_held_out:
            corpus = prepare(settings.data, target, replace(options, held_out=HELD_OUT), settings.seed)
        if not corpus.has_held_out:
            raise DataError(f"{settings.data} is too small to hold a part out. Give more data, or add --eval-data.")
        if corpus.target.processor and (cp := self._job.options.cp) > 1:
            raise OptionError(f"{settings.data} has images, and cp={cp} shares out only text. Use --cp 1.")
        return corpus

    def _lay_out(self, model: Any) -> Engine:
        # An engine's parts refer to each other, so the last model's weights go only when the collector runs.
        gc.collect()
        given = self._job.options.keywords(self._world.device.type)
        keywords = {name: given[name] for name in LAYOUT_OPTIONS}
        if self._corpus.longest_sequence > self._corpus.seq_len:
            keywords["apart_from"] = keywords["apart_from"] or self._corpus.seq_len
        return parallelize(model, None, balance="none", **keywords)

    def _held_out_loss(self, engine: Engine) -> float:
        total = 0.0
        tokens = 0
        for batch in self._held_out_batches():
            report = engine.evaluate(batch)
            total += report.loss * report.tokens
            tokens += report.tokens
        if not tokens:
            raise DataError("The held-out data has no token to predict. Hold out more, with --held-out or --eval-data.")
        return total / tokens

    def _held_out_batches(self) -> Iterator[Batch]:
        left = self._job.settings.sequences
        for sequences in self._corpus.held_out(self._rows):
            corpus, _ = sequences[0]
            yield self._corpus.batch_of(sequences[:left], corpus.facts["restarts_positions"])
            left -= len(sequences)
            if left <= 0:
                return
