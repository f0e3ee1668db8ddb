"""The objective: a batch's summed loss over its count, plus each micro-batch's balance terms.

Each micro-batch's loss is divided by the whole batch's count here. After that, gradients are only ever summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sennit.core.groups import Groups
from sennit.core.world import World
from sennit.model.rotary import forget_earlier_passes
from sennit.objective.balancing import Balancing
from sennit.objective.batch import Cutter, MicroBatch, Share, count_tokens
from sennit.objective.routing import Routing
from sennit.objective.task import Task
from sennit.options import Options


@dataclass
class Tally:
    """This rank's share of a step's numbers. They stay on the device until the step ends."""

    share: Share
    losses: torch.Tensor  # the task's, then each term
    counts: torch.Tensor  # as `RoutingWatch.sizes` says
    predicting: bool = False
    """Whether the passes keep their outputs, in place of a loss."""
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)


class Objective:
    def __init__(self, task: Task, balancing: Balancing, options: Options, groups: Groups, world: World) -> None:
        self.task, self.balancing, self.terms, self.watch = task, balancing, balancing.terms, balancing.watch()
        self.widths = [term.formula.width for term in self.terms]
        self._device = world.device
        # Where the objective depends on which rows share a micro-batch, that must not follow the layout.
        micro_batch = options.micro_batch or (1 if balancing.couples_rows else None)
        self.cutter = Cutter(world, groups, micro_batch, task.check, task.images)
        for rotary in balancing.rotaries:
            forget_earlier_passes(rotary)

    def new_tally(self, share: Share, predicting: bool = False) -> Tally:
        losses = torch.zeros(1 + len(self.terms), dtype=torch.float64, device=self._device)
        return Tally(share, losses, losses.new_zeros(sum(self.watch.sizes), dtype=torch.int64), predicting)

    def term_sums(self, routing: Routing) -> Tensor:
        """What the balance terms need of this rank's routers, end to end. It adds up over a pipeline's stages."""
        zeros = torch.zeros(sum(self.widths) or 1, device=self._device)
        by_term = zip(self.terms, zeros.split(self.widths or 1), strict=False)
        return torch.cat([torch.stack([zero, *term.formula.sums(routing)]).sum(0) for term, zero in by_term] or [zeros])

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
