"""Records a rank's collectives and sends, and replays all ranks' under NCCL's rules to find a hang or a mismatch.

gloo forgives much that NCCL does not: it matches sends with receives in any order, and runs several calls at once.
In the replay every call blocks its rank until all its peers have reached it, so no group can overtake another. Only
the sends and receives of one `batch_isend_irecv` go ahead together.
"""

from collections import deque
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    kind: str
    group: str
    ranks: tuple[int, ...]
    """Those that take part. Of a send or a receive: the sender, then the receiver."""
    payload: frozenset
    """What must be the same on all of them."""
    on_host: bool = False


class OrderError(AssertionError):
    """What would hang, or exchange the wrong data, on NCCL."""


class Recorder:
    def __init__(self):
        self.batches = []
        """In the order of their start. Each is a list of calls, and most have one."""
        self._host_groups, self._is_batching = set(), False

    @contextmanager
    def watching(self):
        new_group, batch_isend_irecv = dist.new_group, dist.batch_isend_irecv

        def noted_group(*args, **kwargs):
            group = new_group(*args, **kwargs)
            if kwargs.get("backend") == "gloo":
                self._host_groups.add(group.group_name)
            return group

        def noted_batch(operations):
            self.batches.append([])
            self._is_batching = True
            try:
                return batch_isend_irecv(operations)
            finally:
                self._is_batching = False

        with mock.patch.multiple(dist, new_group=noted_group, batch_isend_irecv=noted_batch):
            yield

    def note(self, operator, args):
        """Takes an operator of torch.distributed as it is dispatched. None if it talks to no group."""
        given = {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)}
        if "process_group" in given:
            group = dist.ProcessGroup.unbox(given["process_group"])
        elif isinstance(group := given.get("group_name"), str):
            group = dist.distributed_c10d._resolve_process_group(group)
        if group is None:
            return None
        kind, ranks = operator.overloadpacket.__name__.strip("_"), tuple(dist.get_process_group_ranks(group))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        # Each rank of an all-to-all has sizes of its own, and the root of a gather has more tensors than the others.
        payload = frozenset((tensor.dtype, None if "alltoall" in kind else tensor.numel()) for tensor in tensors)
        if kind in ("send", "recv"):
            ranks = (dist.get_rank(), ranks[given["dst"]]) if kind == "send" else (ranks[given["src"]], dist.get_rank())
            kind = "send"
        call = Call(kind, group.group_name, ranks, payload, group.group_name in self._host_groups)
        if self._is_batching:
            self.batches[-1].append(call)
        else:
            self.batches.append([call])
        return call


def replay(batches_by_rank):
    """Raises an `OrderError` unless every rank gets to its end. Returns the number of calls."""
    queues = [deque(list(batch) for batch in batches) for batches in batches_by_rank]

    def next_in(rank, like):
        """The call that `rank` has started on the same channel, which is the one that NCCL would pair with `like`."""
        started = queues[rank][0] if queues[rank] else []
        return next((call for call in started if _channel(call) == _channel(like)), None)

    done = 0
    while any(queues):
        started = (call for queue in queues if queue for call in queue[0])
        ready = next((call for call in started if all(next_in(rank, call) for rank in call.ranks)), None)
        if ready is None:
            places = "\n".join(f"rank {rank}: {queue[0] if queue else 'done'}" for rank, queue in enumerate(queues))
            raise OrderError(f"After {done} calls the ranks would wait for each other for ever:\n{places}")
        calls = {rank: next_in(rank, ready) for rank in ready.ranks}
        if len(set(calls.values())) > 1:
            raise OrderError(f"After {done} calls the ranks would pair calls that differ: {calls}")
        for rank, call in calls.items():
            queues[rank][0].remove(call)
            if not queues[rank][0]:
                queues[rank].popleft()
        done += 1
    return done


def _channel(call):
    return call.group, call.ranks if call.kind == "send" else None
