"""Random numbers that follow from a seed, and not from what a rank has drawn before."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers in the body follow from `seed`. Afterwards the generators are as they were."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


class Randomness:
    """A pass's random numbers follow from a seed and a counter, so that there is no generator state to lose."""

    def __init__(self, seed: int, device: torch.device, share: int = 0) -> None:
        """`share` is which share of each row's tokens this rank has."""
        self.seed = seed
        self.rounds = 0
        self._device = device
        self._share = share

    def of(self, *place: int) -> AbstractContextManager[None]:
        return seeded(zlib.crc32(repr((self.seed, self.rounds, place)).encode(), self._share), self._device)
