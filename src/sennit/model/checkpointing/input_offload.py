"""Keeps the blocks' inputs, which are all that activation checkpointing keeps, in host memory."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sennit.core.host_link import Copy, HostLink


@dataclass
class _Saved:
    on_host: Copy
    earlier: "weakref.ref[_Saved] | None"
    """The block before, which backward comes to next."""
    arriving: Copy | None = None


class InputOffload:
    def __init__(self, link: HostLink) -> None:
        self._link = link
        self._latest: weakref.ref[_Saved] | None = None

    def saving(self, args: Sequence[Any]) -> saved_tensors_hooks:
        """Only the first argument goes. Masks and RoPE's angles are the same tensors in every block."""
        hidden = id(args[0]) if args else None
        return saved_tensors_hooks(lambda each: self._send(each) if id(each) == hidden else each.detach(), self._take)

    def _send(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self._link.to_host(tensor), self._latest)
        self._latest = weakref.ref(saved)
        return saved

    def _take(self, saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor, event = saved.arriving or self._link.to_device(*saved.on_host)
        saved.arriving = None
        if saved.earlier and (earlier := saved.earlier()):
            earlier.arriving = earlier.arriving or self._link.to_device(*earlier.on_host)
        event.wait()
        return tensor
