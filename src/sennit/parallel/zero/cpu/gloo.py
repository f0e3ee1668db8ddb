"""What FSDP gathers and reduces with on the CPU.

gloo's own all-gather goes through a fresh buffer of the whole size, and its reduce-scatter is an all-reduce of a copy.
Its broadcast and all-to-all do the same jobs in place, or with half the traffic. On a GPU, streams let these run beside
the passes. Here gloo's threads do, as long as nothing waits for them before it must.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sennit.core.stopwatch import waiting_for_peers


class _Comm:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllOf(dist.Work):
    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, *_: Any) -> bool:  # type: ignore[override]
        with waiting_for_peers():
            return all(work.wait() for work in self._works)


class GatherByBroadcasts(_Comm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> dist.Work:
        """FSDP waits for the result when the unit is about to run."""
        shards = output_tensor.view(group.size(), -1)
        shards[group.rank()].copy_(input_tensor)
        return _AllOf(
            [dist.broadcast(shard, group=group, group_src=at, async_op=True) for at, shard in enumerate(shards)]
        )


class _Sum(NamedTuple):
    work: Any
    own: Tensor
    """This rank's term, to which the others are added."""
    others: Tensor  # [ranks - 1, len(own)]

    def finish(self) -> None:
        with waiting_for_peers():
            self.work.wait()
        for other in self.others:
            self.own.add_(other)


class PendingSums:
    """The reduce-scatters that are under way. FSDP has made gradients of their results, which nothing may read yet."""

    def __init__(self, one_at_a_time: bool) -> None:
        """`one_at_a_time` bounds the memory, for the ZeRO stages that shard gradients to save it."""
        self._sums: list[_Sum] = []
        self._one_at_a_time = one_at_a_time

    def add(self, pending: _Sum) -> None:
        while self._sums and (self._one_at_a_time or self._sums[0].work.is_completed()):
            self._sums.pop(0).finish()
        self._sums.append(pending)

    def finish(self) -> None:
        while self._sums:
            self._sums.pop(0).finish()


class SumByExchange(_Comm):
    def __init__(self, pending: PendingSums, is_read_at_once: Callable[[], bool]) -> None:
        """`is_read_at_once` says whether FSDP will add the result to a gradient that it has already."""
        self._pending = pending
        self._is_read_at_once = is_read_at_once

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        terms = input_tensor.view(group.size(), -1)
        me = group.rank()
        output_tensor.copy_(terms[me])
        # This rank's own term does not travel. The others have to lie together, which at either end they do.
        leaving = (
            terms[1:] if me == 0 else terms[:-1] if me == len(terms) - 1 else torch.cat([terms[:me], terms[me + 1 :]])
        )
        arriving = torch.empty_like(leaving)
        sizes = [int(rank != me) for rank in range(len(terms))]
        work = dist.all_to_all_single(arriving, leaving, sizes, sizes, group, async_op=True)
        self._pending.add(_Sum(work, output_tensor, arriving))
        if self._is_read_at_once():
            self._pending.finish()


class GlooCollectives:
    def __init__(self, one_at_a_time: bool) -> None:
        self._pending = PendingSums(one_at_a_time)

    def serve(self, unit: Any, has_gradient: Callable[[], bool]) -> None:
        """Has an FSDP unit use these collectives."""
        unit.set_custom_all_gather(GatherByBroadcasts())
        unit.set_custom_reduce_scatter(SumByExchange(self._pending, has_gradient))

    def finish(self) -> None:
        """Call it before any gradient is read."""
        self._pending.finish()
