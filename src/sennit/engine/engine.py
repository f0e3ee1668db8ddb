"""Runs training steps on a model that `parallelize` has laid out."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sennit.checkpoint.gather import Gatherer, gather_everywhere
from sennit.engine.batch import Batch, Cutter, MicroBatch, Share, count_rows, padding_mask, take_rows
from sennit.engine.parts import Parts
from sennit.engine.passes import Tally
from sennit.engine.report import Report, merge
from sennit.engine.saving import Saver
from sennit.errors import DataError, LayoutError, OptionError
from sennit.hf.export import Contents, export_model
from sennit.layout import Layout
from sennit.options import require_count
from sennit.weights import Weight

log = logging.getLogger("sennit")
ROUNDING = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The share by which a loss may change through rounding alone, and the experts that it makes a token choose."""


class Engine:
    """Made by `parallelize`. Every rank makes the same calls, in the same order."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._cutter = Cutter(parts.world, parts.data, parts.layout.pp, parts.micro_batch, parts.passes.task.check)
        self._may_have_own_term = bool(parts.balancing.own_layers) and parts.micro_batch is None
        self._since_update: Report | None = None
        self._by_hand: Tally | None = None
        self._awaits_backward = False
        self._unheeded = parts.balancing.only_in_step if parts.world.rank == 0 else []
        # transformers' language models keep rows apart, but for what `Balancing` has found.
        is_cut = parts.layout.dp * parts.layout.pp > 1
        self._may_couple_rows = is_cut and parts.passes.task.uses_own_loss and not parts.passes.task.shifts
        parts.updater.optimizer.register_step_pre_hook(self._refuse_step_by_hand)
        self._saver = Saver(parts)
        self._timing, self._seconds = parts.passes.stopwatch.timing, dict[str, float]()

    @property
    def model(self) -> nn.Module:
        return self._parts.passes.root.model

    @property
    def layout(self) -> Layout:
        return self._parts.layout

    @property
    def device(self) -> torch.device:
        return self._parts.world.device

    @property
    def rank(self) -> int:
        return self._parts.world.rank

    @property
    def data_rank(self) -> int:
        """Which share of the rows is this rank's: a distributed sampler's `rank`."""
        return self._parts.data.index

    @property
    def data_ranks(self) -> int:
        """How many shares of the rows there are: a distributed sampler's `num_replicas`."""
        return self._parts.data.size

    @property
    def loss_scale(self) -> float:
        return self._parts.updater.scale.value

    @property
    def steps(self) -> int:
        """Updates so far, skipped ones too. A checkpoint keeps it."""
        return self._parts.updater.steps

    @property
    def micro_batch(self) -> int | None:
        """The rows in one pass. None if they follow from the batch and the layout."""
        return self._cutter.micro_batch

    @property
    def seconds(self) -> dict[str, float]:
        """This rank's time in the last step: "forward", "backward", "sync" and "update"."""
        return dict(self._seconds)

    def step(self, batch: Batch, *, local: bool = False) -> Report:
        """`forward_backward`, then `update`."""
        return self._update(self._forward_backward(batch, local))

    def forward_backward(self, batch: Batch, *, local: bool = False) -> Report:
        """Adds the batch's gradients to those since the last update. With `local`, it is this rank's own rows."""
        tally = self._forward_backward(batch, local)
        report = self._report(tally, self._sum(*self._numbers(tally)))
        self._since_update = merge(self._since_update, report)
        return report

    def update(self) -> Report:
        """Clips the gradients, steps the optimizer and clears them. Skips the step if any is not finite."""
        skipped_backward, self._awaits_backward = self._awaits_backward, False
        if skipped_backward and self._since_update is None and any(s.used for s in self._parts.storage.trainable):
            raise OptionError("loss.backward() gives gradients of the wrong scale here. Call engine.backward(loss).")
        return self._update(None)

    def evaluate(self, batch: Batch, *, local: bool = False) -> Report:
        """The losses in evaluation mode. Gradients, counters and random numbers are left as they are."""
        return self._evaluate(self._share(batch, local))

    def predict(self, batch: Batch) -> torch.Tensor:
        """The model's first output for the whole batch, in evaluation mode, in host memory on every rank."""
        row = self._cutter.agree(batch, local=False)
        if row is None:
            raise DataError("The batch has no rows, so there is nothing to predict.")
        tally = self._parts.passes.new_tally(self._cutter.cut(batch, False, row, 0))
        tally.predicting = True
        with self._evaluating():
            self._parts.runner.run(tally)
        outputs = {n: output for part in self._parts.world.gather_objects(tally.outputs) for n, output in part.items()}
        return torch.cat([outputs[number] for number in sorted(outputs)])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model on this rank's own data, for a hand-written loop."""
        if self.layout.pp > 1:
            raise LayoutError(f"With pp={self.layout.pp} no rank has the whole model to call. Use step, or pp=1.")
        passes = self._parts.passes
        args, kwargs = passes.to_model((args, kwargs))
        with passes.randomness.of(self.data_rank), passes.watch.watching(padding_mask(kwargs)) as routing:
            output = passes.root(lambda: self.model(*args, **kwargs))
        if torch.is_grad_enabled():
            if unheeded := " and ".join(self._unheeded):
                log.warning("engine(...) trains on the loss that you pass, so %s has no effect. Use step.", unheeded)
                self._unheeded = []
            self._awaits_backward = self._awaits_backward or self._by_hand is None
            passes.randomness.rounds += 1
            passes.watch.add_counts(routing, self._hand_tally().counts)
        return output

    def backward(self, loss: torch.Tensor) -> None:
        """`loss` is this rank's mean. Gradients are averaged over the data ranks, and add up until `update`."""
        share = loss.float() / self.data_ranks
        self._awaits_backward = False
        self._hand_tally().losses[0] += share.detach().reshape(())
        self._parts.storage.before_backward(is_last=True)
        (share * self.loss_scale).backward()

    def full_parameters(self) -> dict[str, torch.Tensor]:
        """Every parameter whole, in fp32 and host memory, on every rank. For tests and small models."""
        weights = [weight for weight in self._parts.weights if weight.is_parameter]
        return self._gather(weights, {weight: weight.master for weight in weights if weight.held})

    def full_gradients(self) -> dict[str, torch.Tensor]:
        """Like `full_parameters`, for the trainable ones' gradients: summed over ranks, unscaled and unclipped."""
        storage = self._parts.storage
        storage.finish_sums()
        parts = {store.weight: store.gradient() / self.loss_scale for store in storage.trainable}
        return self._gather([weight for weight in self._parts.weights if weight.trainable], parts)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        extra: Mapping[str, Any] | None = None,
        keep: int | None = None,
        background: bool = False,
    ) -> Path:
        """Adds a checkpoint to `folder`, and returns its path. `keep` then removes all but that many, newest first.

        `extra` is rank 0's plain values, which `load` returns. With `background`, a copy is written while training
        goes on, and `wait_for_save` or the next `save` or `load` raises any error.
        """
        if keep is not None:
            require_count("keep", keep)
        if self._since_update is not None:
            raise OptionError("A checkpoint holds no gradients, and some are waiting. Call update before save.")
        return self._saver.save(Path(folder), extra or {}, keep, background)

    def wait_for_save(self) -> None:
        self._saver.wait()

    def load(self, folder: str | os.PathLike[str], *, optimizer: bool = True) -> dict[str, Any]:
        """Loads a checkpoint, or the newest whole one in `folder`, whatever layout saved it. Returns its `extra`.

        With `optimizer=False` it loads the weights alone.
        """
        extra = self._saver.load(Path(folder), optimizer)
        self._since_update = self._by_hand = None
        return extra

    def export(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        *,
        overwrite: bool = False,
        merge: bool = False,
    ) -> None:
        """Writes safetensors files, and the config of a transformers model. The default type is fp32.

        Of a PeftModel it writes the adapter or, with `merge`, the model with the adapter added to its weights.
        """
        parts = self._parts
        masters = {weight: weight.master for weight in parts.weights if weight.held}
        gatherer = Gatherer(parts.weights, masters, parts.world)
        contents = Contents(parts.skeleton, parts.weights, gatherer.fetch, parts.adapter, gatherer.owners)
        export_model(contents, parts.world, Path(folder), dtype, overwrite, merge)

    def _refuse_step_by_hand(self, *_: Any) -> None:
        parts = self._parts
        has_gradients = self._since_update or self._by_hand or any(store.used for store in parts.storage.trainable)
        if has_gradients and not parts.updater.is_stepping:
            raise OptionError(
                "optimizer.step() does not see the engine's gradients, and would train nothing. Call engine.update() "
                "in its place, or engine.step() in a DeepSpeed script."
            )

    def _gather(self, weights: list[Weight], parts: Mapping[Weight, torch.Tensor]) -> dict[str, torch.Tensor]:
        wholes, adapter = gather_everywhere(weights, parts, self._parts.world), self._parts.adapter
        return adapter.in_peft_form(wholes, adapter.names) if adapter else wholes

    def _share(self, batch: Batch, local: bool) -> Share:
        task = self._parts.passes.task
        row = self._cutter.agree(batch, local)
        if row is not None:
            task.require_labels(row)
            if task.shifts is None and task.could_shift(row):
                self._learn_shift(row)
            if self._may_have_own_term:
                self._look_for_own_term(row)
            if self._may_couple_rows and self.micro_batch is None and not local and count_rows(batch) > 1:
                self._look_for_coupled_rows(take_rows(batch, 0, 2))
        return self._cutter.cut(batch, local, row, task.count(batch) if count_rows(batch) else 0)

    def _learn_shift(self, row: Batch) -> None:
        """Finds out whether the loss ignores a row's first label, as next-token prediction does."""
        task, losses = self._parts.passes.task, []
        task.shifts = False
        for first in (0, 1):
            labels = torch.zeros_like(row["labels"])
            labels[:, 0] = first
            probe = {**row, "labels": labels}
            if isinstance(row.get("attention_mask"), torch.Tensor) and row["attention_mask"].ndim == 2:
                probe["attention_mask"] = torch.ones_like(row["attention_mask"])
            losses.append(self._evaluate(self._cutter.cut(probe, False, probe, 1)).loss)
        task.shifts = losses[0] == losses[1]

    def _look_for_own_term(self, row: Batch) -> None:
        """A model that adds its layers' `aux_loss` to its loss has a balance term, and so the default for one."""
        tally = self._parts.passes.new_tally(self._cutter.cut(row, False, row, 1))
        with torch.no_grad(), self._parts.balancing.spoiling_own_terms():
            self._parts.runner.run(tally)
        if self._sum(tally.losses)[0][0].isnan():
            self._cutter.micro_batch = 1
        self._may_have_own_term = not self.model.training

    def _look_for_coupled_rows(self, pair: Batch) -> None:
        """A model whose rows affect each other, as through a mean over the batch, must see the batch in one pass."""
        self._may_couple_rows = False

        def summed_loss(*groups: Batch) -> float:
            passes = [MicroBatch(rows, next(numbers)) for rows in groups]
            return self._evaluate(Share(passes, 1, 1)).loss

        # Each pass has random numbers of its own, so a loss that is only noisy shows in the first two.
        numbers, rows = itertools.count(), [take_rows(pair, row, row + 1) for row in (0, 1)]
        together, again, apart = summed_loss(pair), summed_loss(pair), summed_loss(*rows)
        if together == again and abs(together - apart) > ROUNDING[self._parts.passes.dtype] * abs(together):
            self._cutter.is_whole = True
            if self.rank == 0:
                log.warning(
                    "The loss of two rows in one pass is not the sum of their losses alone. To give one process's "
                    "result, each batch runs as one pass on one rank. Set micro_batch to cut it, in every layout alike."
                )

    def _forward_backward(self, batch: Batch, local: bool) -> Tally:
        passes = self._parts.passes
        with self._timing("sync"):
            tally = passes.new_tally(self._share(batch, local))
        with torch.enable_grad(), self._timing("backward"):
            self._parts.runner.run(tally, self.loss_scale)
        passes.randomness.rounds += 1
        return tally

    def _evaluate(self, share: Share) -> Report:
        tally = self._parts.passes.new_tally(share)
        with self._evaluating():
            self._parts.runner.run(tally)
        return self._report(tally, self._sum(*self._numbers(tally)))

    def _update(self, tally: Tally | None) -> Report:
        tallies = [each for each in (tally, self._by_hand) if each is not None]
        with self._timing("sync"):
            # All of a step's numbers travel in one collective.
            numbers = (part for each in tallies for part in self._numbers(each))
            survey, *sums = self._sum(self._parts.updater.survey(self.device), *numbers)
        report = self._since_update
        for place, each in enumerate(tallies):
            report = merge(report, self._report(each, sums[2 * place : 2 * place + 2]))
        with self._timing("update"):
            norm, skipped = self._parts.updater.apply(survey)
        if report and not skipped:
            self._parts.rebalancer.note(report.tokens_per_expert)
            if self._parts.balancing.bias:
                self._parts.balancing.bias.update(report.tokens_per_expert)
        with self._timing("sync"):
            self._parts.rebalancer.after_update(self.steps)
        self._seconds = self._parts.passes.stopwatch.take()
        self._since_update = self._by_hand = None
        return replace(report or Report(), grad_norm=norm, skipped=skipped)

    def _hand_tally(self) -> Tally:
        self._by_hand = self._by_hand or self._parts.passes.new_tally(Share([], 0, 0))
        return self._by_hand

    def _numbers(self, tally: Tally) -> tuple[torch.Tensor, torch.Tensor]:
        # TP ranks have seen the same tokens, so one speaks for all.
        if self._parts.tensor.index > 0:
            return torch.zeros_like(tally.losses), torch.zeros_like(tally.counts)
        return tally.losses, tally.counts

    def _sum(self, *vectors: torch.Tensor) -> list[torch.Tensor]:
        joined = torch.cat([vector.to(self.device, torch.float64) for vector in vectors])
        return list(self._parts.world.everyone.sum_(joined).cpu().split([len(vector) for vector in vectors]))

    def _report(self, tally: Tally, sums: list[torch.Tensor]) -> Report:
        passes = self._parts.passes
        (loss, *values), (*layers, dropped) = sums[0].tolist(), sums[1].long().split(passes.watch.sizes)
        terms = {term.name: value for term, value in zip(passes.terms, values, strict=True)}
        counts = tuple(tuple(layer.tolist()) for layer in layers)
        share = int(dropped) / max(1, sum(map(sum, counts)))
        tokens, by_rank = round(tally.share.count), self._parts.rebalancer.tokens_per_rank(counts)
        return Report(loss, tokens=tokens, dropped=share, tokens_per_expert=counts, tokens_per_rank=by_rank, **terms)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training
