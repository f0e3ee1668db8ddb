"""One forward pass over one micro-batch, and the objective that it adds to."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
from sennit.moe.balance import PooledBalance, RoutingWatch
from sennit.pipeline.visit import Visit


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
    losses: torch.Tensor  # [2]: task, balance
    counts: torch.Tensor  # [all layers' experts]
    predicting: bool = False
    """Whether the passes keep their outputs, in place of a loss."""
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)


class Randomness:
    """A pass's random numbers follow from a seed and a counter, so that there is no generator state to lose."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.rounds = seed, 0
        self._device = device

    @contextmanager
    def of(self, *place: int) -> Iterator[None]:
        seed = zlib.crc32(repr((self.seed, self.rounds, place)).encode())
        on_gpu = self._device.type == "cuda"
        with torch.random.fork_rng(devices=[self._device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield


@dataclass
class Passes:
    root: Root
    task: Task
    vocabulary: Vocabulary
    watch: RoutingWatch
    balance: PooledBalance | None
    balance_weight: float
    randomness: Randomness
    device: torch.device
    dtype: torch.dtype

    def new_tally(self, share: Share) -> Tally:
        losses = torch.zeros(2, dtype=torch.float64, device=self.device)
        return Tally(share, losses, torch.zeros(sum(self.watch.sizes), dtype=torch.int64, device=self.device))

    def to_device(self, values: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), values)

    def to_model(self, values: Any) -> Any:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        return tree_map_only(torch.Tensor, cast, self.to_device(values))

    def no_sums(self) -> torch.Tensor:
        return torch.zeros(self.balance.width if self.balance else 1, device=self.device)

    def forward(self, micro: MicroBatch, tally: Tally, visit: Visit) -> Any:
        """This micro-batch's part of the whole batch's objective or, before the last stage, the tensors to send on."""
        return self.root(lambda: self._forward(micro, tally, visit))

    def _forward(self, micro: MicroBatch, tally: Tally, visit: Visit) -> Any:
        batch, seeding = self.to_device(dict(micro.inputs)), partial(self.randomness.of, micro.number)
        inputs = self.to_model(self.task.inputs(batch, with_loss=not tally.predicting))
        fusing = self.vocabulary.fusing() if self.task.uses_own_loss and not tally.predicting else nullcontext()
        with seeding(), self.watch.watching(padding_mask(batch)) as routing, fusing:
            output = visit.run(lambda: self.root.model(**inputs), seeding)
            loss = self._task_loss(output, batch, micro, tally, visit) if visit.is_last else None
        if not micro.is_filler:
            self.watch.add_counts(routing, tally.counts)
        sums = torch.stack([visit.carried, *(self.balance.sums(routing) if self.balance else ())]).sum(dim=0)
        if loss is None:
            return sums, *visit.sent
        weight = 0 if micro.is_filler else 1
        objective = loss * (weight / (tally.share.count or 1))
        tally.losses[0] += objective.detach()
        if self.balance is not None:
            term = self.balance.term(sums) * (weight * count_tokens(micro.inputs) / (tally.share.tokens or 1))
            tally.losses[1] += term.detach()
            objective = objective + self.balance_weight * term
        return objective

    def _task_loss(self, output: Any, batch: Batch, micro: MicroBatch, tally: Tally, visit: Visit) -> torch.Tensor:
        try:
            if not tally.predicting:
                return self.task.summed_loss(output, batch)
            if not micro.is_filler:
                tally.outputs[micro.number] = first_output(output).cpu().clone()
        except SennitError as error:
            visit.fail(error)
        return visit.carried.sum() * 0
