"""Makes the trials of `probe/losses.py` on the first batches, and sets the count and the cut by what they show."""

import logging
import math
from typing import TYPE_CHECKING

from torch import Tensor

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch, count_rows, pick_runs
from sennit.batching.micro_batches import MicroBatch, RankBatch
from sennit.core.torch_private import tree_map_only
from sennit.errors import OptionError
from sennit.losses.base import Loss
from sennit.losses.own import OwnLoss
from sennit.losses.user import TokenLoss, UserLoss
from sennit.probe.losses import model_loss_adds_up, on_trial, poisoned_aux_loss, token_loss_adds_up, with_first_label

if TYPE_CHECKING:
    from sennit.engine.step import Step

log = logging.getLogger("sennit")
TRIED_BATCHES = 4
"""So many batches are tried, of those whose loss is not zero."""
TRIED_RUNS = 4
"""The model runs on up to so many runs of `rows_together` rows of each."""


class FirstBatchTrials:
    def __init__(self, step: "Step") -> None:
        self._step = step
        self._batcher = step.batcher
        self._may_have_own_term = bool(step.balancing.own_layers)
        self._tries_left = 0 if step.loss.adds_up_over_rows else TRIED_BATCHES

    def run(self, checked: CheckedBatch) -> None:
        """A collective. Once all is known, it does nothing."""
        if checked.first_rows is None:
            return
        if self._step.counter.needs_shift_trial(checked.first_rows):
            self._learn_shift(checked.first_rows)
        # With a `micro_batch`, every layout cuts the batch alike.
        if self._may_have_own_term and self._batcher.micro_batch is None:
            self._look_for_own_term(checked.first_rows)
        if self._tries_left and self._batcher.micro_batch is None:
            self._look_for_coupled_rows(checked)

    def _learn_shift(self, rows: Batch) -> None:
        self._step.counter.shifts_labels = False
        losses = [self._loss_of_rows(with_first_label(rows, label), evaluating=True) for label in (0, 1)]
        self._step.counter.shifts_labels = losses[0] == losses[1]

    def _look_for_own_term(self, rows: Batch) -> None:
        """A model that adds its layers' `aux_loss` to its loss has a balance term, and so the default for one."""
        with poisoned_aux_loss(self._step.balancing.own_layers):
            if math.isnan(self._loss_of_rows(rows, evaluating=False)):
                self._batcher.fix_micro_batch()
        # A model may add the term only while it trains.
        self._may_have_own_term = not self._step.model.training

    def _loss_of_rows(self, rows: Batch, evaluating: bool) -> float:
        checked = CheckedBatch(rows, False, self._step.counter.images.by_row(rows), rows)
        return self._step.run_without_gradients(self._batcher.cut(checked, 1), self._step.loss, evaluating).loss

    def _look_for_coupled_rows(self, checked: CheckedBatch) -> None:
        """A loss whose rows affect each other must see the batch in one pass."""
        layout = self._step.parallel.groups.layout
        has_one_run = not checked.local and count_rows(checked.by_row) <= self._batcher.together
        if layout.dp * layout.pp == 1 or has_one_run:
            return
        loss = self._step.loss
        adds_up = self._try_function(loss, checked) if isinstance(loss, TokenLoss) else self._try_model(loss, checked)
        if adds_up is None:
            return
        if adds_up:
            self._tries_left -= 1
            return
        self._batcher.keeps_batch_whole = True
        cause = "The loss of rows in one pass is not the sum of their losses alone, or it fails on those."
        advice = "Return a sum and not a mean, keep runs of rows whole with rows_together, or set micro_batch."
        if checked.local and layout.dp > 1:
            raise OptionError(f"{cause} With local=True the result would follow the layout. {advice}")
        self._tries_left = 0
        if self._step.world.rank == 0:
            log.warning("%s To give one process's result, each batch runs as one pass on one rank. %s", cause, advice)

    def _try_function(self, loss: TokenLoss, checked: CheckedBatch) -> bool | None:
        batch = checked.by_row
        together = self._batcher.together
        mine = None
        if runs := count_rows(batch) // together:
            if checked.local:
                # Its own rows once more stand for the other ranks' rows.
                batch = pick_runs(batch, [*range(runs)] * 2, together)
            mine = token_loss_adds_up(loss.function, batch, together, self._tries_left, self._step.device)
        answers = [answer for answer in self._step.world.gather_objects(mine) if answer is not None]
        return all(answers) if answers else None

    def _try_model(self, loss: Loss, checked: CheckedBatch) -> bool | None:
        is_own = isinstance(loss, OwnLoss)
        if isinstance(loss, UserLoss):
            loss = loss.with_function(on_trial(loss.function))

        def loss_of(micro_batch: MicroBatch) -> float:
            return self._step.run_without_gradients(RankBatch([micro_batch], 1, 1), loss).loss

        dtype = self._step.blueprint.dtype
        return model_loss_adds_up(loss_of, self._sample(checked), self._batcher.together, dtype, is_own)

    def _sample(self, checked: CheckedBatch) -> Batch:
        """The same on every rank. It is from all over the batch, whose first rows may have nothing to learn."""
        runs = count_rows(checked.by_row) // self._batcher.together
        ranks = 1 if checked.local else self._step.parallel.groups.layout.dp
        tried = min(TRIED_RUNS, max(2, -(-runs // ranks)))
        places = [place * (runs - 1) // (tried - 1) for place in range(tried)]
        sample = pick_runs(checked.by_row, places, self._batcher.together) if runs else {}
        if checked.local:
            return max(self._step.world.gather_objects(tree_map_only(Tensor, Tensor.cpu, sample)), key=count_rows)
        return sample
