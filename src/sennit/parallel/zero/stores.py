"""The ways in which a rank keeps one weight and its gradient. Master values and gradient sums are fp32."""

from typing import Any, cast

import torch
from torch import nn

from sennit.core.weights import Weight
from sennit.kernels.experts.main_grad import MainGrad


class LocalStore:
    """A weight that ZeRO does not shard. In low precision the model sees a working copy."""

    def __init__(self, weight: Weight, device: torch.device, master_dtype: torch.dtype, dtype: torch.dtype) -> None:
        self.weight = weight
        weight.install(torch.empty(weight.region.shape, dtype=master_dtype, device=device))
        weight.master = weight.installed
        self.main_grad: MainGrad | None = None
        self._used = False
        if dtype != master_dtype:
            weight.install(torch.empty_like(weight.master, dtype=dtype, requires_grad=False))
        if weight.trainable:
            weight.installed.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, installed: torch.Tensor) -> None:
        master, gradient = self.weight.master, installed.grad
        self._used = self._used or gradient is not None
        if installed is not master and gradient is not None:
            master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
            installed.grad = None

    @property
    def used(self) -> bool:
        return self._used or (self.main_grad is not None and self.main_grad.used)

    def gradient(self) -> torch.Tensor:
        master = self.weight.master
        if self.main_grad is not None:
            return self.main_grad.total()
        # Fused AdamW misreads a gradient that is not contiguous.
        master.grad = torch.zeros_like(master) if master.grad is None else master.grad.contiguous()
        return master.grad

    def clear(self) -> None:
        self.weight.master.grad = None
        self._used = False
        if self.main_grad is not None:
            self.main_grad.reset()

    @torch.no_grad()
    def refresh(self) -> None:
        if self.weight.installed is not self.weight.master:
            self.weight.installed.copy_(self.weight.master)


class ShardedStore:
    """A weight that FSDP manages. The optimizer gets a plain tensor on the shard's memory."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.used = False
        self._sharded: Any = weight.installed
        weight.master = nn.Parameter(cast(Any, weight.installed).detach().to_local(), weight.trainable)

    def watch_gathered(self) -> None:
        """An unused parameter is reduced as zeros. One process gives it no gradient, and the optimizer skips it."""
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


Store = LocalStore | ShardedStore
