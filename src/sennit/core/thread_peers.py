"""Threads that stand in for ranks, so that a trial needs no process group."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from sennit.core.collectives import Peers

Result = TypeVar("Result")


def run_on_threads(run_rank: Callable[[Peers], Result], ranks: int) -> list[Result]:
    barrier = threading.Barrier(ranks, timeout=600)
    table = [None] * ranks

    def run_thread(index: int) -> Result:
        try:
            return run_rank(_ThreadPeers(ranks, index, barrier, table))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run_thread, index) for index in range(ranks)]
    for future in futures:
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]


@dataclass
class _ThreadPeers:
    size: int
    index: int
    barrier: threading.Barrier
    table: list[Any]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.all_gather(tensor).sum(dim=0)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._exchange(tensor, torch.stack)

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        return self._exchange(rows.split(sending), lambda table: torch.cat([sent[self.index] for sent in table]))

    def _exchange(self, mine: Any, read: Callable[[list[Any]], Tensor]) -> Tensor:
        self.table[self.index] = mine
        self.barrier.wait()
        result = read(self.table)
        self.barrier.wait()
        return result
