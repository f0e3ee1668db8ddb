"""The ways in which a rank keeps one weight and its gradient.

The optimizer updates a master weight, which is fp32. In a 16-bit pass the model sees a working copy of it. A store
allocates both, adds up the gradient in fp32, and brings the working copy up to date after each update.
"""

from typing import Any, Protocol, cast

import torch
from torch import nn

from sennit.core.host_link import Copy, HostLink
from sennit.core.weights import Weight
from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.lean_adamw.step import SplitMaster
from sennit.parallel.zero.plan import is_split, master_dtype, stored_shape


class Store(Protocol):
    """All that the engine may ask of a store. Making one sets `weight.master` and `weight.values`."""

    @property
    def weight(self) -> Weight: ...

    @property
    def used(self) -> bool:
        """Whether a backward has reached the weight. If none has, one process would not step it."""

    def gradient(self) -> torch.Tensor:
        """The sum so far, like `weight.master` and in fp32. It may be changed in place."""

    def clear(self) -> None:
        """Forgets the gradient."""

    def refresh(self) -> None:
        """Makes the model see the master weight's values."""


class LocalStore:
    """A weight that ZeRO does not shard. In low precision the model sees a working copy."""

    def __init__(self, weight: Weight, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the type of a pass."""
        self.weight = weight
        self._used = False
        self.main_grad: MainGrad | None = None
        stored = master_dtype(weight, dtype)
        self._shape = stored_shape(weight, weight.region.shape)
        self._seen = weight.type_in_pass(dtype, stored)
        self._allocate(device, stored, dtype)
        if weight.trainable:
            weight.installed.register_post_accumulate_grad_hook(self._note_gradient)

    def _allocate(self, device: torch.device, stored: torch.dtype, dtype: torch.dtype) -> None:
        weight = self.weight
        weight.install(torch.empty(self._shape, dtype=self._seen, device=device))
        if is_split(weight, dtype):
            weight.master = nn.Parameter(weight.installed.detach())
            weight.master.grad_dtype = torch.float32
            weight.values = SplitMaster(weight.master, torch.empty_like(weight.master, dtype=torch.int16))
        elif stored == self._seen:
            _set_master(weight, weight.installed)
        else:
            _set_master(weight, _like_installed(weight, torch.empty(self._shape, dtype=stored, device=device)))

    def _note_gradient(self, installed: torch.Tensor) -> None:
        gradient = installed.grad
        if gradient is not None and installed is not self.weight.master:
            self._add(gradient)
            installed.grad = None
        self._used = self._used or gradient is not None

    def _add(self, gradient: torch.Tensor) -> None:
        master = self.weight.master
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)

    @property
    def used(self) -> bool:
        return self._used or (self.main_grad is not None and self.main_grad.used)

    def gradient(self) -> torch.Tensor:
        master = self.weight.master
        if self.main_grad is not None:
            return self.main_grad.total()
        # Fused AdamW misreads a gradient that is not contiguous.
        master.grad = torch.zeros_like(master, dtype=torch.float32) if master.grad is None else master.grad.contiguous()
        return master.grad

    def clear(self) -> None:
        self.weight.master.grad = None
        self._used = False
        if self.main_grad is not None:
            self.main_grad.reset()

    @torch.no_grad()
    def refresh(self) -> None:
        if self.weight.master.dtype != self._seen:
            self.weight.installed.copy_(self.weight.master)


class OffloadedStore(LocalStore):
    """A local weight whose master is in host memory, or whose working copy is paged, or both."""

    def __init__(self, weight: Weight, link: HostLink, dtype: torch.dtype) -> None:
        self._link = link
        self._has_sum = False
        super().__init__(weight, link.device, dtype)
        # It is kept between steps, since the system would have to clear its pages each time.
        self._sum = torch.empty_like(weight.master) if weight.trainable and weight.is_on_host else None

    def _allocate(self, device: torch.device, stored: torch.dtype, dtype: torch.dtype) -> None:
        weight = self.weight
        shape = self._shape
        # Code outside its block that read a paged weight would get NaN, and so not pass unseen.
        self.placeholder = torch.full((), torch.nan, dtype=self._seen, device=device).expand(shape)
        weight.install(self.placeholder if weight.is_paged else torch.empty(shape, dtype=self._seen, device=device))
        self._pinned = self._link.lasting(shape, self._seen) if weight.is_paged and weight.is_on_host else None
        if self._pinned is not None and stored == self._seen:
            master = self._pinned
        else:
            master = torch.empty(shape, dtype=stored, device="cpu" if weight.is_on_host else device)
        _set_master(weight, _like_installed(weight, master))

    def fetch(self) -> Copy:
        """Starts making the working copy of a paged weight."""
        if self._pinned is None:
            return Copy(self.weight.master.detach().to(self._seen), None)
        return self._link.to_device(self._pinned)

    def _add(self, gradient: torch.Tensor) -> None:
        if self._sum is None:
            return super()._add(gradient)
        self._link.add_on_host(self._sum, gradient, overwrite=not self._has_sum)
        self._has_sum = True
        return None

    def gradient(self) -> torch.Tensor:
        if self._sum is None:
            return super().gradient()
        self._link.finish_sums()
        had_sum = self._has_sum
        self._has_sum = True
        return self._sum if had_sum else self._sum.zero_()

    def clear(self) -> None:
        self._link.finish_sums()
        self._has_sum = False
        super().clear()

    @torch.no_grad()
    def refresh(self) -> None:
        if not self.weight.is_paged:
            self._link.upload(self.weight.master, self.weight.installed)
        elif self._pinned is not None and self.weight.master.dtype != self._seen:
            self._pinned.copy_(self.weight.master)


class ShardedStore:
    """A weight that FSDP manages. The optimizer gets a plain tensor on the shard's memory."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.used = False
        self._sharded: Any = weight.installed
        _set_master(weight, nn.Parameter(cast(Any, weight.installed).detach().to_local(), weight.trainable))

    def watch_gathered(self) -> None:
        """FSDP reduces an unused parameter's gradient as zeros, so only a hook can tell whether it was used."""
        if self.weight.trainable:
            self.weight.installed.register_post_accumulate_grad_hook(lambda _: setattr(self, "used", True))

    @property
    def has_sum(self) -> bool:
        return self._sharded.grad is not None

    @torch.no_grad()
    def gradient(self) -> torch.Tensor:
        if self._sharded.grad is None:
            self._sharded.grad = torch.zeros_like(self._sharded)
        return self._sharded.grad.to_local()

    def clear(self) -> None:
        self._sharded.grad = self.weight.master.grad = None
        self.used = False

    def refresh(self) -> None:
        """The next gather reads the shard."""


def _like_installed(weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(tensor, weight.trainable) if weight.is_parameter else tensor


def _set_master(weight: Weight, master: torch.Tensor) -> None:
    weight.master = master
    weight.values = QuantizedStack(master, weight.quant_format) if weight.quant_format else master.detach()
