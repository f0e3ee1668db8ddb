"""A step's numbers. Each rank adds up its own on the device, and one all-reduce then makes reports of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sennit.engine.report import Report, add_sums
from sennit.parallel.apply import Parallel
from sennit.parallel.expert.rebalance import Rebalancer
from sennit.routing.terms import Term


@dataclass
class StepMetrics:
    """This rank's share of one batch's numbers."""

    count: float
    """What the batch's loss is divided by."""
    losses: Tensor
    """The task's, then each balance term."""
    counts: Tensor
    """Tokens for each expert, and the dropped choices, as `RoutingRecorder.sizes` says."""
    sums: dict[str, Any] | None
    """Those that the loss reports, if it is of a kind that does."""
    by_micro_batch: dict[int, Tensor] = field(default_factory=dict)
    """Each one's part of the objective, by its number. Only the last stage of a pipeline has them."""
    shared_tokens: int = 0

    def add_sums(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            assert self.sums is not None, "A loss that reports sums must set `reports_sums`."
            self.sums[name] = self.sums.get(name, 0) + torch.as_tensor(value).detach().double().reshape(())


class MetricsReducer:
    def __init__(self, parallel: Parallel, terms: Sequence[Term], sizes: Sequence[int], rebalancer: Rebalancer) -> None:
        self._world = parallel.world
        self._terms = terms
        self._sizes = list(sizes)
        self._rebalancer = rebalancer
        # TP ranks have seen the same tokens, and CP ranks have the same losses. So the first speaks for all.
        self._gives_counts = parallel.groups.along("tp").index == 0
        self.gives_losses = self._gives_counts and parallel.groups.along("cp").index == 0

    def zeros(self, count: float, has_sums: bool = False) -> StepMetrics:
        losses = torch.zeros(1 + len(self._terms), dtype=torch.float64, device=self._world.device)
        counts = losses.new_zeros(sum(self._sizes), dtype=torch.int64)
        return StepMetrics(count, losses, counts, {} if has_sums else None)

    def all_reduce(self, batches: Sequence[StepMetrics], *others: Tensor) -> tuple[list[Report], Tensor]:
        """Each batch's report, and the sum of `others`. All travel together, so the host synchronizes once."""
        vectors = []
        for metrics in batches:
            losses = metrics.losses if self.gives_losses else torch.zeros_like(metrics.losses)
            shared = losses.new_full((1,), metrics.shared_tokens * self.gives_losses)
            vectors.append(torch.cat([losses, metrics.counts.double() * self._gives_counts, shared]))
        totals = self._world.everyone.all_reduce(torch.cat([*vectors, *others])).cpu()
        *by_batch, rest = totals.split([*map(len, vectors), sum(map(len, others))])
        return list(map(self._report, batches, by_batch)), rest

    def _report(self, metrics: StepMetrics, totals: Tensor) -> Report:
        loss, *values = totals[: len(metrics.losses)].tolist()
        *layers, dropped = totals[len(metrics.losses) : -1].long().split(self._sizes)
        counts = tuple(tuple(layer.tolist()) for layer in layers)
        extras = {term.name: value for term, value in zip(self._terms, values, strict=True)}
        if metrics.sums is not None:
            mine = {name: float(value) for name, value in metrics.sums.items()} if self.gives_losses else {}
            extras["sums"] = add_sums(self._world.gather_objects(mine))
        return Report(
            loss,
            tokens=round(metrics.count),
            shared_tokens=int(totals[-1]),
            dropped=int(dropped) / max(1, sum(map(sum, counts))),
            tokens_per_expert=counts,
            tokens_per_rank=self._rebalancer.tokens_per_rank(counts),
            **extras,
        )
