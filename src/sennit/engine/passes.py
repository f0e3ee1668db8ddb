"""One forward pass over one micro-batch, and the objective that it adds to."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from sennit.engine.batch import MicroBatch, Share, count_tokens, padding_mask
from sennit.engine.task import Task, first_output
from sennit.moe.balance import PooledBalance, RoutingWatch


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

    def objective(self, micro: MicroBatch, tally: Tally) -> torch.Tensor:
        """This micro-batch's part of the whole batch's objective."""
        return self.root(lambda: self._objective(micro, tally))

    def _objective(self, micro: MicroBatch, tally: Tally) -> torch.Tensor:
        batch, weight = self.to_device(dict(micro.inputs)), 0 if micro.is_filler else 1
        with self.randomness.of(micro.number), self.watch.watching(padding_mask(batch)) as routing:
            output = self.root.model(**self.to_model(self.task.inputs(batch, with_loss=True)))
            objective = self.task.summed_loss(output, batch) * (weight / (tally.share.count or 1))
        tally.losses[0] += objective.detach()
        if not micro.is_filler:
            self.watch.add_counts(routing, tally.counts)
        if self.balance is not None and routing.logits:
            term = self.balance.term(torch.stack(self.balance.sums(routing)).sum(dim=0))
            term = term * (weight * count_tokens(micro.inputs) / (tally.share.tokens or 1))
            tally.losses[1] += term.detach()
            objective = objective + self.balance_weight * term
        return objective

    def predict(self, micro: MicroBatch, tally: Tally) -> None:
        inputs = self.to_model(self.task.inputs(micro.inputs, with_loss=False))
        with self.randomness.of(micro.number):
            output = first_output(self.root(lambda: self.root.model(**inputs)))
        if not micro.is_filler:
            tally.outputs[micro.number] = output.cpu().clone()
