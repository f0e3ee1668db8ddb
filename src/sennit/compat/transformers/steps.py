"""The engine's step in transformers' loop, and what is logged of it.

The loop reads `gradient_accumulation_steps` rounds of batches (`rounds.py`), and calls `training_step` for each. The
engine wants them all at once, for a pipeline and to reduce gradients only once. So the last call runs them all.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sennit.batching.batch import Batch
from sennit.batching.micro_batches import MicroBatch
from sennit.compat.transformers.laying_out import LayingOut
from sennit.compat.transformers.losses import ModelLoss
from sennit.compat.transformers.rounds import Round
from sennit.engine.report import Report


class BatchSize(NamedTuple):
    labels: int | None
    tokens: int
    unpadded: int
    has_mask: bool


class Steps(LayingOut):
    """A part of `Trainer`."""

    _aux_losses: list[float]
    """Those of the steps since the last logged line."""

    def _get_num_items_in_batch(self, rounds: list[Round], device: torch.device) -> None:
        """The loop calls it with all of a step's rounds, before the first `training_step`."""
        self._rounds = rounds
        self._batches: dict[int, Batch] = {}
        for number, one_round in enumerate(rounds):
            self._batches |= {number * self.engine.layout.ranks + place: each for place, each in one_round.mine.items()}
        mine = {number: self._measure(batch) for number, batch in self._batches.items()}
        self._sizes = self.engine.rank_state.world.gather_dicts(mine)

    def training_step(self, model: nn.Module, inputs: Round, num_items_in_batch: None = None) -> Tensor:
        if inputs is not self._rounds[-1]:
            return torch.zeros((), device=self.args.device)
        model.train()
        state = self.engine.rank_state
        state.clip_at(self._options.get("clip", self.args.max_grad_norm if self.args.max_grad_norm > 0 else None))
        counts = [size.labels for size in self._sizes.values()]
        total = None if None in counts else sum(filter(None, counts))
        report = state.passes.forward_backward(
            self._micro_batches(self._batches, dict.fromkeys(self._batches, total), len(counts))
        )
        self._note_metrics("train", report, len(counts), scale=1)
        return torch.tensor(state.objective(report), device=self.args.device)

    def _losses_of(self, one_round: Round) -> dict[int, float]:
        counts = {place: self._measure(batch).labels for place, batch in one_round.mine.items()}
        everyone = self.engine.rank_state.world.gather_dicts(counts)
        losses, report = self.engine.rank_state.passes.evaluate(self._micro_batches(one_round.mine, everyone, 1))
        self._note_metrics("eval", report, len(losses), scale=1 / len(losses))
        # The model's mean over no labels is NaN, which the loop may then leave out.
        is_own = isinstance(self._loss, ModelLoss)
        return {place: math.nan if is_own and everyone[place] == 0 else loss for place, loss in losses.items()}

    def _micro_batches(
        self, batches: dict[int, Batch], num_items: Mapping[int, int | None], count: int
    ) -> list[MicroBatch]:
        """Weighs each batch as transformers does, in a step of `count` batches."""
        if self._loss is None:
            return self._cut_further(batches, count)
        is_counted = None not in num_items.values() and (
            self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        )
        self._loss.num_items = (
            {number: torch.tensor(items) for number, items in num_items.items()} if is_counted else None
        )
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = is_counted or self.compute_loss_func is not None
        # transformers adds the batches' balance terms up, so that their weight grows with the number of ranks.
        term_share = 1 / count if self._options.get("balance", "model") == "model" else None
        loss_share = 1 if is_scaled else 1 / count
        return [MicroBatch(batch, number, False, loss_share, term_share) for number, batch in batches.items()]

    def _cut_further(self, batches: dict[int, Batch], count: int) -> list[MicroBatch]:
        """For the engine's own objective, where `micro_batch` may be fewer rows than the collator's."""
        size = self._options.get("micro_batch")
        if not (size and self.model.training):
            return [MicroBatch(batch, number) for number, batch in batches.items()]
        micro_batches = []
        for number, batch in batches.items():
            for piece, rows in enumerate(self.engine.rank_state.passes.pieces_of(batch, size)):
                micro_batches.append(MicroBatch(rows, number + piece * self.engine.layout.ranks * len(self._rounds)))
        return micro_batches

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self.optimizer.grad_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self.optimizer.grad_norm

    # What is logged.

    def _measure(self, batch: Batch) -> BatchSize:
        main_input = batch.get(getattr(self.model, "main_input_name", "input_ids"))
        tokens = main_input.numel() if isinstance(main_input, Tensor) else 0
        pad = getattr(self.processing_class, "pad_token_id", None)
        if "attention_mask" in batch:
            unpadded = int(batch["attention_mask"].sum())
        else:
            unpadded = int((main_input != pad).sum()) if isinstance(main_input, Tensor) and pad is not None else tokens
        labels = self._loss.count_labels(batch) if self._loss and "labels" in batch else None
        return BatchSize(labels, tokens, unpadded, "attention_mask" in batch)

    def floating_point_ops(self, inputs: Round) -> float:
        """The loop adds the ranks' up."""
        tokens = sum(size.tokens for size in self._sizes.values()) if inputs is self._rounds[-1] else 0
        return self._flops_per_token * tokens / self.args.world_size

    def _track_num_input_tokens(self, inputs: Round) -> None:
        kind = self.args.include_num_input_tokens_seen
        if kind != "no" and inputs is self._rounds[-1]:
            sizes = self._sizes.values()
            self.state.num_input_tokens_seen += sum(s.unpadded if kind == "non_padding" else s.tokens for s in sizes)

    def _note_metrics(self, mode: str, report: Report, batches: int, scale: float) -> None:
        """`report` is of so many batches, and `scale` turns its balance term into their mean."""
        if mode == "train" and self.engine.rank_state.has_balance_term:
            self._aux_losses.append(report.aux_loss)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._aux_losses:
            logs["aux_loss"] = fmean(self._aux_losses)
            self._aux_losses.clear()
        super().log(logs, start_time)
