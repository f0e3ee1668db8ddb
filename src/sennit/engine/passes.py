"""One forward pass over one micro-batch, and the objective that it adds to."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from sennit.engine.batch import Batch, MicroBatch, Share, count_tokens, padding_mask
from sennit.engine.head import Vocabulary
from sennit.engine.task import Task, first_output
from sennit.errors import SennitError
from sennit.hf.host_checks import HostChecks
from sennit.moe.balance import Term
from sennit.moe.watch import RoutingWatch
from sennit.pipeline.visit import Visit
from sennit.stopwatch import Stopwatch
from sennit.world import seeded


class Root(nn.Module):
    """Stands above the model, so that FSDP sees a whole pass, loss included, as one forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


@dataclass
class Tally:
    """This rank's share of a step's numbers. They stay on the device until the step ends."""

    share: Share
    losses: torch.Tensor  # the task's, then each term
    counts: torch.Tensor  # as `RoutingWatch.sizes` says
    predicting: bool = False
    """Whether the passes keep their outputs, in place of a loss."""
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)


class Randomness:
    """A pass's random numbers follow from a seed and a counter, so that there is no generator state to lose."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.rounds = seed, 0
        self._device = device

    def of(self, *place: int) -> AbstractContextManager[None]:
        return seeded(zlib.crc32(repr((self.seed, self.rounds, place)).encode()), self._device)


@dataclass
class Passes:
    root: Root
    task: Task
    vocabulary: Vocabulary
    watch: RoutingWatch
    terms: Sequence[Term]
    randomness: Randomness
    device: torch.device
    dtype: torch.dtype
    host_checks: HostChecks | None = None

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.device)

    def new_tally(self, share: Share) -> Tally:
        losses = torch.zeros(1 + len(self.terms), dtype=torch.float64, device=self.device)
        return Tally(share, losses, torch.zeros(sum(self.watch.sizes), dtype=torch.int64, device=self.device))

    def to_device(self, values: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), values)

    def to_model(self, values: Any) -> Any:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        return tree_map_only(torch.Tensor, cast, self.to_device(values))

    def no_sums(self) -> torch.Tensor:
        return torch.zeros(sum(term.formula.width for term in self.terms) or 1, device=self.device)

    def forward(self, micro: MicroBatch, tally: Tally, visit: Visit) -> Any:
        """This micro-batch's part of the whole batch's objective or, before the last stage, the tensors to send on."""
        with self.stopwatch.timing("forward") if torch.is_grad_enabled() else nullcontext():
            return self.root(lambda: self._forward(micro, tally, visit))

    def _forward(self, micro: MicroBatch, tally: Tally, visit: Visit) -> Any:
        batch, seeding = self.to_device(dict(micro.inputs)), partial(self.randomness.of, micro.number)
        # Counted as the user gave it, in host memory, so that the host does not wait for the device.
        count = self.task.count(micro.inputs) if self.task.uses_own_loss and not tally.predicting else None
        inputs = self.to_model(self.task.inputs(batch, with_loss=not tally.predicting, has_labels=count != 0))
        unchanged = {key: micro.inputs[key] for key in inputs if key in batch and inputs[key] is batch[key]}
        fusing = self.vocabulary.fusing() if self.task.uses_own_loss and not tally.predicting else nullcontext()
        with seeding(), self.watch.watching(padding_mask(batch)) as routing, fusing:
            with self.host_checks.until_first_block(inputs, unchanged) if self.host_checks else nullcontext():
                output = visit.run(lambda: self.root.model(**inputs), seeding)
            loss = self._task_loss(output, batch, count, micro, tally, visit) if visit.is_last else None
        if not micro.is_filler:
            self.watch.add_counts(routing, tally.counts)
        before = visit.carried.split([term.formula.width for term in self.terms] or [1])
        mine = [term.formula.sums(routing) for term in self.terms] or [[]]
        sums = [torch.stack([carried, *layers]).sum(dim=0) for carried, layers in zip(before, mine, strict=True)]
        if loss is None:
            return torch.cat(sums), *visit.sent
        weight = 0 if micro.is_filler else 1
        objective = loss * (weight / (tally.share.count or 1))
        tally.losses[0] += objective.detach()
        for place, term in enumerate(self.terms):
            value = term.formula.term(sums[place]) * (weight * count_tokens(micro.inputs) / (tally.share.tokens or 1))
            tally.losses[1 + place] += value.detach()
            objective = objective + term.weight * value
        return objective

    def _task_loss(
        self, output: Any, batch: Batch, count: float | None, micro: MicroBatch, tally: Tally, visit: Visit
    ) -> torch.Tensor:
        try:
            if not tally.predicting:
                return self.task.summed_loss(output, batch, count)
            if not micro.is_filler:
                tally.outputs[micro.number] = first_output(output).cpu().clone()
        except SennitError as error:
            visit.fail(error)
        return visit.carried.sum() * 0
