"""What only a run of the model can tell about its loss. Each trial is made once, on rows of the first batch."""

import itertools
import logging
import math
from collections.abc import Callable

import torch

from sennit.core.groups import Groups
from sennit.model.blueprint import Blueprint
from sennit.objective.batch import Batch, MicroBatch, Share, take_rows
from sennit.objective.images import joined
from sennit.objective.objective import Objective
from sennit.options import Options

log = logging.getLogger("sennit")
ROUNDING = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The share by which a loss may change through rounding alone, and the experts that it makes a token choose."""


class Trials:
    def __init__(
        self,
        objective: Objective,
        blueprint: Blueprint,
        groups: Groups,
        options: Options,
        loss_of: Callable[..., float],
    ) -> None:
        """`loss_of(share, evaluating)` runs the micro-batches without gradients, and is a collective."""
        self._task, self._balancing, self._cutter = objective.task, objective.balancing, objective.cutter
        self._blueprint, self._loss_of, self._warns = blueprint, loss_of, groups.rank == 0
        self._may_have_own_term = bool(self._balancing.own_layers)
        # transformers' language models keep rows apart, but for what `Balancing` has found.
        is_cut = groups.layout.dp * groups.layout.pp > 1
        self._may_couple_rows = is_cut and self._task.uses_own_loss and not self._task.shifts
        has_function = self._task.reads_output or self._task.token_loss_fn is not None
        self._may_not_add_up = has_function and options.micro_batch is None and options.rows_together == 1
        self._data_ranks = groups.layout.dp

    def run(self, row: Batch, whole: Batch | None) -> None:
        """`row` is the same on all ranks. `whole` is the whole batch, if all ranks have it."""
        if self._task.shifts is None and self._task.could_shift(row):
            self._learn_shift(row)
        if self._may_have_own_term and self._cutter.micro_batch is None:
            self._look_for_own_term(row)
        if self._may_couple_rows and self._cutter.micro_batch is None and whole and self._cutter.count_rows(whole) > 1:
            self._look_for_coupled_rows(take_rows(self._task.images.by_row(whole), 0, 2))
        rows = self._cutter.count_rows(whole) if self._may_not_add_up and whole else 0
        if whole and rows > self._cutter.rows_in_pass(rows, self._data_ranks):
            self._look_at_loss_function(take_rows(self._task.images.by_row(whole), 0, 2))

    def _learn_shift(self, row: Batch) -> None:
        """Finds out whether the loss ignores a row's first label, as next-token prediction does."""
        self._task.shifts, losses = False, []
        for first in (0, 1):
            labels = torch.zeros_like(row["labels"])
            labels[:, 0] = first
            probe = {**row, "labels": labels}
            if isinstance(row.get("attention_mask"), torch.Tensor) and row["attention_mask"].ndim == 2:
                probe["attention_mask"] = torch.ones_like(row["attention_mask"])
            losses.append(self._loss_of(self._cutter.cut(probe, False, probe, 1), evaluating=True))
        self._task.shifts = losses[0] == losses[1]

    def _look_for_own_term(self, row: Batch) -> None:
        """A model that adds its layers' `aux_loss` to its loss has a balance term, and so the default for one."""
        with self._balancing.poisoning_aux_loss():
            if math.isnan(self._loss_of(self._cutter.cut(row, False, row, 1), evaluating=False)):
                self._cutter.micro_batch = self._cutter.together
        self._may_have_own_term = not self._blueprint.model.training

    def _look_for_coupled_rows(self, pair: Batch) -> None:
        """A model whose rows affect each other, as through a mean over the batch, must see the batch in one pass."""
        self._may_couple_rows = False
        if self._differ_apart(pair):
            self._cutter.is_whole = True
            if self._warns:
                log.warning(
                    "The loss of two rows in one pass is not the sum of their losses alone. To give one process's "
                    "result, each batch runs as one pass on one rank. Set micro_batch to cut it, in every layout alike."
                )

    def _look_at_loss_function(self, pair: Batch) -> None:
        self._may_not_add_up, self._task.is_on_trial = False, True
        try:
            differ = self._differ_apart(pair)
        finally:
            self._task.is_on_trial = False
        if differ and self._warns:
            log.warning(
                "The loss function does not add up over rows, and this layout cuts the batch, so the result follows "
                "the layout. Set rows_together to keep runs of rows whole, or fix the cut with micro_batch."
            )

    def _differ_apart(self, pair: Batch) -> bool:
        numbers = itertools.count()
        # Each pass has random numbers of its own, so a loss that is only noisy shows in the first two.
        together, again, apart = (
            self._loss_of(Share([MicroBatch(joined(rows), next(numbers)) for rows in passes], 1, 1), evaluating=True)
            for passes in ([pair], [pair], [take_rows(pair, 0, 1), take_rows(pair, 1, 2)])
        )
        is_far = abs(together - apart) > ROUNDING[self._blueprint.dtype] * abs(together)
        return (together == again and is_far) or (math.isnan(apart) and not self._task.uses_own_loss)
