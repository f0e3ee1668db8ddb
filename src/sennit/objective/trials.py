"""What only a run of the model can tell about its loss. The trials are made on rows of the first batches."""

import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from sennit.core.groups import Groups
from sennit.core.randomness import seeded
from sennit.core.torch_private import tree_map_only
from sennit.core.world import World
from sennit.errors import OptionError
from sennit.model.blueprint import Blueprint
from sennit.objective.batch import Batch, MicroBatch, Share, count_rows, take_rows
from sennit.objective.images import joined
from sennit.objective.objective import Objective
from sennit.objective.preference import PreferenceLoss
from sennit.objective.task import IGNORED
from sennit.options import Options

log = logging.getLogger("sennit")
ROUNDING = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The share by which a loss may change through rounding alone, and the experts that it makes a token choose."""
TRIED_BATCHES, TRIED_RUNS = 4, 4
"""So many batches are tried, of those whose loss is not zero. The model runs on up to so many runs of rows of each."""


class Trials:
    def __init__(
        self,
        objective: Objective,
        blueprint: Blueprint,
        world: World,
        groups: Groups,
        options: Options,
        loss_of: Callable[..., float],
    ) -> None:
        """`loss_of(share, evaluating)` runs the micro-batches without gradients, and is a collective."""
        self._task, self._balancing, self._cutter = objective.task, objective.balancing, objective.cutter
        self._blueprint, self._loss_of, self._warns = blueprint, loss_of, groups.rank == 0
        self._may_have_own_term = bool(self._balancing.own_layers)
        self._world, self._layout = world, groups.layout
        # transformers' language models keep rows apart, but for what `Balancing` has found.
        is_plain = self._task.uses_own_loss and self._task.shifts
        has_function = self._task.reads_output or self._task.token_loss_fn is not None
        is_ours = isinstance(self._task.token_loss_fn, PreferenceLoss)
        may_couple_rows = (has_function and not is_ours) or (self._task.uses_own_loss and not is_plain)
        self._tries_left = TRIED_BATCHES * may_couple_rows

    def run(self, row: Batch, batch: Batch, local: bool) -> None:
        """`row` is the same on all ranks, and so is `batch` unless it is `local`."""
        if self._task.shifts is None and self._task.could_shift(row):
            self._learn_shift(row)
        if self._may_have_own_term and self._cutter.micro_batch is None:
            self._look_for_own_term(row)
        # With a `micro_batch`, every layout cuts the batch alike.
        if self._tries_left and self._cutter.micro_batch is None:
            self._look_for_coupled_rows(self._task.images.by_row(batch), local)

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

    def _look_for_coupled_rows(self, batch: Batch, local: bool) -> None:
        """A loss whose rows affect each other, as through a mean over the batch, must see the batch in one pass."""
        rows = count_rows(batch)
        may_be_cut = self._layout.dp * self._layout.pp > 1
        if not may_be_cut or (rows <= self._cutter.together and not local):
            return
        self._task.is_on_trial = True
        try:
            adds_up = (self._function_adds_up if self._task.token_loss_fn else self._model_adds_up)(batch, local)
        finally:
            self._task.is_on_trial = False
        self._tries_left -= adds_up is not None
        if adds_up is not False:
            return
        self._tries_left, self._cutter.is_whole = 0, True
        cause = "The loss of rows in one pass is not the sum of their losses alone, or it fails on those."
        advice = "Return a sum and not a mean, keep runs of rows whole with rows_together, or set micro_batch."
        if local and self._layout.dp > 1:
            self._tries_left = 1
            raise OptionError(f"{cause} With local=True the result would follow the layout. {advice}")
        if self._warns:
            log.warning("%s To give one process's result, each batch runs as one pass on one rank. %s", cause, advice)

    def _function_adds_up(self, batch: Batch, local: bool) -> bool | None:
        """A `token_loss_fn` needs no model, so all rows are tried, on random numbers. None if no rank can tell."""
        verdict, device, together = None, self._world.device, self._cutter.together
        if count_rows(batch):
            if local:
                # Its own rows once more stand for the other ranks' rows.
                batch = _picked(batch, [*range(count_rows(batch) // together)] * 2, together)
            batch = tree_map_only(torch.Tensor, lambda each: each.to(device), dict(batch))
            with seeded(self._tries_left, device):
                log_probs = -2 * torch.rand(batch["labels"].shape, device=device) * (batch["labels"] != IGNORED)

            def loss_of(start: int, stop: int) -> float:
                with torch.no_grad():
                    return float(self._task.token_loss(log_probs[start:stop], take_rows(batch, start, stop))[0])

            with seeded(0, device):
                rows = len(log_probs)
                apart = [loss_of(start, start + together) for start in range(0, rows, together)]
                verdict = _judge(loss_of(0, rows), loss_of(0, rows), apart, ROUNDING[torch.float32])
        verdicts = self._world.gather_objects(verdict)
        return False if False in verdicts else True in verdicts or None

    def _model_adds_up(self, batch: Batch, local: bool) -> bool | None:
        """Runs from all over the batch, since the first few may be alike or have nothing to learn."""
        together, runs = self._cutter.together, count_rows(batch) // self._cutter.together
        tried = min(TRIED_RUNS, max(2, -(-runs // (1 if local else self._layout.dp))))
        places = [place * (runs - 1) // (tried - 1) for place in range(tried)]
        sample: Any = _picked(batch, places, together) if runs else None
        if local:
            samples = self._world.gather_objects(tree_map_only(torch.Tensor, torch.Tensor.cpu, sample))
            sample = max(filter(None, samples), key=count_rows)
        numbers = itertools.count()

        def loss_of(rows: Batch) -> float:
            # Each pass has random numbers of its own, so a loss that is only noisy shows when it is repeated.
            share = Share([MicroBatch(joined(rows), next(numbers))], 1, 1)
            return self._loss_of(share, evaluating=True)

        apart = [
            loss_of(take_rows(sample, start, start + together)) for start in range(0, count_rows(sample), together)
        ]
        if self._task.uses_own_loss and math.isnan(sum(apart)):
            return None
        return _judge(loss_of(sample), loss_of(sample), apart, ROUNDING[self._blueprint.dtype])


def _judge(together: float, again: float, apart: list[float], rounding: float) -> bool | None:
    """A function that fails on a part of the rows gives NaN there."""
    if math.isnan(sum(apart)):
        return False
    size = max(abs(together), sum(map(abs, apart)))
    if together != again or not size:
        return None if together == again else True
    return abs(together - sum(apart)) <= rounding * size


def _picked(batch: Batch, places: list[int], together: int) -> Batch:
    """These runs of rows, as a batch."""
    runs = [take_rows(batch, place * together, (place + 1) * together) for place in places]

    def join(key: str, value: Any) -> Any:
        if runs[0][key] is value:
            return value
        parts = [run[key] for run in runs]
        return torch.cat(parts) if isinstance(value, torch.Tensor) else [row for part in parts for row in part]

    return {key: join(key, value) for key, value in batch.items()}
