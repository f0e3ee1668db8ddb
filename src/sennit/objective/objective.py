"""The objective: a batch's summed loss over its count, plus each micro-batch's balance terms.

Each micro-batch's loss is divided by the whole batch's count here. After that, gradients are only ever summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import reduce_from
from sennit.core.torch_private import tree_map_only
from sennit.errors import ModelError
from sennit.model.rotary import forget_earlier_passes
from sennit.objective.balance import GlobalBalance
from sennit.objective.balancing import Balancing
from sennit.objective.batch import Batch, Cutter, MicroBatch, Share, count_tokens
from sennit.objective.by_token import lasting, lazily, token_losses
from sennit.objective.router_replay import RouterReplay
from sennit.objective.routing import RouterCounts, Routing
from sennit.objective.task import Task, first_output
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.context.documents import Documents


class Wanted(Enum):
    """What passes are run for."""

    LOSS = auto()
    OUTPUTS = auto()
    LOG_PROBS = auto()
    TEACHING = auto()
    """Logits, lazy if they can be, for a student's passes over the same micro-batches."""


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
    sums: dict[str, Any] = field(default_factory=dict)
    """Those that `token_loss_fn` reports."""
    taught: "Tally | None" = None
    """The teacher's."""
    head: dict[str, Tensor] | None = None
    """A teacher's copy of its head, if ZeRO frees that after each pass."""
    router_counts: RouterCounts | None = None
    """This rank's, if a global balance term needs them."""
    batch_counts: Callable[[], RouterCounts | None] = lambda: None
    """All ranks'. The ranks first call it together, when each has counted all its tokens."""


class _OnOtherStages:
    def __getitem__(self, _: object = None) -> NoReturn:
        raise ModelError(
            "loss_fn reads router_logits, and a stage has only its own. Use balance and z_weight, or pp=1."
        )

    __iter__ = __len__ = __getitem__


class Objective:
    def __init__(
        self, task: Task, balancing: Balancing, replay: RouterReplay, options: Options, parallel: Parallel
    ) -> None:
        self.task, self.balancing, self.terms, self.replay = task, balancing, balancing.terms, replay
        self.watch, self._stages = balancing.watch(task.shows_router_logits), options.pp
        self.widths = [term.formula.width for term in self.terms]
        self._device, self._context = parallel.world.device, parallel.context
        self.cutter = Cutter(parallel.world, parallel.groups, options, self._check, task.images)
        # Where the objective depends on which rows share a micro-batch, that must not follow the layout.
        if balancing.couples_rows:
            self.cutter.micro_batch = options.micro_batch or options.rows_together
        for rotary in balancing.rotaries:
            forget_earlier_passes(rotary)

    def _check(self, batch: Batch) -> None:
        self.task.check(batch)
        self.replay.check(batch)
        self._context.check(self.task.for_model(batch))

    def new_tally(self, share: Share, wanted: Wanted = Wanted.LOSS) -> Tally:
        losses = torch.zeros(1 + len(self.terms), dtype=torch.float64, device=self._device)
        return Tally(share, losses, losses.new_zeros(sum(self.watch.sizes), dtype=torch.int64), wanted)

    def term_sums(self, routing: Routing) -> Tensor:
        """What the balance terms need of this rank's routers, end to end. It adds up over a pipeline's stages."""
        zeros = torch.zeros(sum(self.widths) or 1, device=self._device)
        by_term = zip(self.terms, zeros.split(self.widths or 1), strict=False)
        return torch.cat([torch.stack([zero, *term.formula.sums(routing)]).sum(0) for term, zero in by_term] or [zeros])

    def show_router_logits(self, output: Any, routing: Routing) -> None:
        """For a `loss_fn`. The model is not asked for them, since it would then add its own term to its loss."""
        if self.task.shows_router_logits and hasattr(output, "router_logits"):
            logits = tuple(scores.logits for scores in routing.scores)
            output.router_logits = logits if self._stages == 1 else _OnOtherStages()

    def task_loss(self, held: Held, tally: Tally, output: Any, tokens: Batch, count: float | None) -> Tensor:
        """A micro-batch's summed loss, the same on all ranks that share out its rows. `tokens` are on the device."""
        if tally.wanted is Wanted.OUTPUTS:
            return self._keep(held, tally, held.whole_rows(first_output(output)).cpu().clone())
        if held.gives_labels:
            return self.task.summed_loss(output, self._on_device(held) if held.reads_output else tokens, count)
        logits, labels, peers = first_output(output), tokens["shift_labels"], self._context.group
        if tally.wanted is Wanted.TEACHING:
            # A filler's are kept too, since the student's filler joins the same collectives.
            tally.outputs[held.micro.number] = lasting(lazily(logits, labels), tally.head)
            return tally.losses.new_zeros(())
        if tally.taught:
            teacher = tally.taught.outputs[held.micro.number]
            return reduce_from(peers, token_losses(lazily(logits, labels), labels, teacher).sum())
        if tally.wanted is Wanted.LOSS and self.task.uses_own_loss:
            return reduce_from(peers, F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum"))
        # Each moves on by one place, to its label's. The columns that were trimmed come back as zeros.
        predicted, length = (
            held.whole_rows(token_losses(lazily(logits, labels), labels)),
            held.micro.inputs["labels"].shape[1],
        )
        log_probs = 0 - F.pad(predicted, (1, length - predicted.shape[1] - 1))
        if tally.wanted is Wanted.LOG_PROBS:
            return self._keep(held, tally, log_probs.cpu())
        loss, sums = self.task.token_loss(log_probs, self._on_device(held))
        for name, value in sums.items() if not held.micro.is_filler else ():
            tally.sums[name] = tally.sums.get(name, 0) + torch.as_tensor(value).detach().double().reshape(())
        return loss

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
            is_a_part = isinstance(term.formula, GlobalBalance)
            share = 1 if is_a_part else count_tokens(micro.inputs) / (tally.share.tokens or 1)
            value = term.formula.term(its_sums) * (weight * share)
            tally.losses[place] += value.detach()
            objective = objective + term.weight * value
        return objective
