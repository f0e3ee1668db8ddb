"""The objective: a batch's summed loss over its count, plus each micro-batch's balance terms.

Each micro-batch's loss is divided by the whole batch's count here. After that, gradients are only ever summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import reduce_from
from sennit.core.torch_private import tree_map_only
from sennit.model.rotary import forget_earlier_passes
from sennit.objective.balancing import Balancing
from sennit.objective.batch import Batch, Cutter, MicroBatch, Share, count_tokens
from sennit.objective.routing import Routing
from sennit.objective.task import Task, first_output
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.context.documents import Documents


class Wanted(Enum):
    """What passes are run for."""

    LOSS = auto()
    OUTPUTS = auto()


@dataclass(frozen=True)
class Held:
    """What this rank runs of a micro-batch."""

    micro: MicroBatch
    tokens: Batch
    """The parts that the model's pass needs, for this rank's columns."""
    documents: Documents | None
    is_needed: Tensor | None  # [rows, columns], false for padding that goes to no expert
    gives_labels: bool
    """Whether the model gets the labels, and so computes its own loss."""
    reads_output: bool
    """Whether a user sees the model's output, in which case all of it is computed."""
    skips_padding: bool

    def whole_rows(self, share: Tensor) -> Tensor:
        return self.documents.gather(share) if self.documents else share


@dataclass
class Tally:
    """This rank's share of a step's numbers. They stay on the device until the step ends."""

    share: Share
    losses: torch.Tensor  # the task's, then each term
    counts: torch.Tensor  # as `RoutingWatch.sizes` says
    wanted: Wanted
    outputs: dict[int, Any] = field(default_factory=dict)
    """By the micro-batch's number, if something other than the loss is wanted."""


class Objective:
    def __init__(self, task: Task, balancing: Balancing, options: Options, parallel: Parallel) -> None:
        self.task, self.balancing, self.terms, self.watch = task, balancing, balancing.terms, balancing.watch()
        self.widths = [term.formula.width for term in self.terms]
        self._device, self._context = parallel.world.device, parallel.context
        # Where the objective depends on which rows share a micro-batch, that must not follow the layout.
        micro_batch = options.micro_batch or (1 if balancing.couples_rows else None)
        self.cutter = Cutter(parallel.world, parallel.groups, micro_batch, self._check, task.images)
        for rotary in balancing.rotaries:
            forget_earlier_passes(rotary)

    def _check(self, batch: Batch) -> None:
        self.task.check(batch)
        self._context.check(self.task.for_model(batch))

    def new_tally(self, share: Share, wanted: Wanted = Wanted.LOSS) -> Tally:
        losses = torch.zeros(1 + len(self.terms), dtype=torch.float64, device=self._device)
        return Tally(share, losses, losses.new_zeros(sum(self.watch.sizes), dtype=torch.int64), wanted)

    def term_sums(self, routing: Routing) -> Tensor:
        """What the balance terms need of this rank's routers, end to end. It adds up over a pipeline's stages."""
        zeros = torch.zeros(sum(self.widths) or 1, device=self._device)
        by_term = zip(self.terms, zeros.split(self.widths or 1), strict=False)
        return torch.cat([torch.stack([zero, *term.formula.sums(routing)]).sum(0) for term, zero in by_term] or [zeros])

    def task_loss(self, held: Held, tally: Tally, output: Any, tokens: Batch, count: float | None) -> Tensor:
        """A micro-batch's summed loss, the same on all ranks that share out its rows. `tokens` are on the device."""
        if tally.wanted is Wanted.OUTPUTS:
            return self._keep(held, tally, held.whole_rows(first_output(output)).cpu().clone())
        if held.gives_labels:
            return self.task.summed_loss(output, self._on_device(held) if held.reads_output else tokens, count)
        logits, labels = first_output(output).float().flatten(0, 1), tokens["shift_labels"].flatten()
        return reduce_from(self._context.group, F.cross_entropy(logits, labels, reduction="sum"))

    def _keep(self, held: Held, tally: Tally, result: Any) -> Tensor:
        if not held.micro.is_filler:
            tally.outputs[held.micro.number] = result
        return tally.losses.new_zeros(())

    def _on_device(self, held: Held) -> Batch:
        return tree_map_only(Tensor, lambda each: each.to(self._device, non_blocking=True), dict(held.micro.inputs))

    def loss(self, micro: MicroBatch, tally: Tally, task_loss: Callable[[], Tensor], sums: Tensor) -> Tensor:
        """This micro-batch's part of the whole batch's objective, from its summed task loss and all `term_sums`."""
        weight = 0 if micro.is_filler else 1
        objective = task_loss() * (weight / (tally.share.count or 1))
        tally.losses[0] += objective.detach()
        for place, (term, its_sums) in enumerate(zip(self.terms, sums.split(self.widths or 1), strict=False), start=1):
            value = term.formula.term(its_sums) * (weight * count_tokens(micro.inputs) / (tally.share.tokens or 1))
            tally.losses[place] += value.detach()
            objective = objective + term.weight * value
        return objective
