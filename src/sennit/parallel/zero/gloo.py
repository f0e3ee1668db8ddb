"""What FSDP gathers and reduces with on the CPU.

gloo's own all-gather goes through a fresh buffer of the whole size, and its reduce-scatter is an all-reduce of a copy.
Its broadcast and all-to-all do the same jobs in place, or with half the traffic.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Comm:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class GatherByBroadcasts(_Comm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        shards = output_tensor.view(group.size(), -1)
        shards[group.rank()].copy_(input_tensor)
        works = [dist.broadcast(shard, group=group, group_src=rank, async_op=True) for rank, shard in enumerate(shards)]
        for work in works:
            work.wait()


class SumByExchange(_Comm):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        arrived = torch.empty_like(input_tensor)
        dist.all_to_all_single(arrived, input_tensor, group=group)
        first, second, *others = arrived.view(group.size(), -1)
        torch.add(first, second, out=output_tensor)
        for other in others:
            output_tensor.add_(other)
