"""Copies between host memory and the device, on streams of their own, so that they overlap with compute.

Short-lived pinned buffers come from PyTorch's caching host allocator, which reuses each once its copy has ended.
On the CPU the same calls make plain copies.
"""

import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

LARGE_BYTES = 2**26
"""From this size on, malloc gives a tensor pages of its own."""
BYTES_UNDER_WAY = 2**30


class Copy(NamedTuple):
    """It may be read on the device after `event.wait()`, and on the host after `event.synchronize()`."""

    tensor: Tensor
    event: Any


class HostLink:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._api = torch.get_device_module(device)
        self._pins = device.type == "cuda"
        self._up = self._api.Stream()
        self._down = self._api.Stream()
        self._adder = ThreadPoolExecutor(1)
        self._sums: deque[tuple[Future[None], int]] = deque()

    def lasting(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Pinned memory of just this size. The caching allocator would round a layer's experts up to a power of two."""
        if not self._pins or shape.numel() * dtype.itemsize < LARGE_BYTES:
            return self._buffer(shape, dtype)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
        return tensor

    def to_device(self, source: Tensor, after: Any = None) -> Copy:
        """`after` is the event of a copy that is still filling `source`."""
        # The new tensor's memory may be in use by work that the device has yet to do.
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        if after is not None:
            after.wait(self._up)
        return self._copy(self._up, source, target, on_device=target)

    def to_host(self, source: Tensor) -> Copy:
        return self._copy(self._down, source, self._buffer(source.shape, source.dtype), on_device=source)

    def upload(self, source: Tensor, target: Tensor) -> None:
        """Rounds on the host, so that fewer bytes travel."""
        target.copy_(self._buffer(target.shape, target.dtype).copy_(source), non_blocking=True)

    def add_on_host(self, total: Tensor, term: Tensor, overwrite: bool) -> None:
        """One thread adds the terms in order as they arrive, while this one goes on feeding the device."""
        while len(self._sums) > 2 and sum(size for _, size in self._sums) > BYTES_UNDER_WAY:
            self._sums.popleft()[0].result()
        self._sums.append((self._adder.submit(_add, total, self.to_host(term), overwrite), term.nbytes))

    def finish_sums(self) -> None:
        while self._sums:
            self._sums.popleft()[0].result()

    def _buffer(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pins)

    def _copy(self, stream: Any, source: Tensor, target: Tensor, on_device: Tensor) -> Copy:
        stream.wait_stream(self._api.current_stream())
        with self._api.stream(stream):
            target.copy_(source.detach(), non_blocking=True)
            (event := self._api.Event()).record(stream)
        if self._pins:
            on_device.record_stream(stream)
        return Copy(target, event)


def _add(total: Tensor, term: Copy, overwrite: bool) -> None:
    term.event.synchronize()
    (Tensor.copy_ if overwrite else Tensor.add_)(total, term.tensor)
