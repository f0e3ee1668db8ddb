"""From summed gradients to new weights: the norm, the loss scale, clipping and the optimizer's step.

Each rank has only a part of the gradients. So `gradient_stats` gives its share of the norm, the ranks add those up, and
`clip_and_step` then comes to the same decision on all of them: all step, or all skip.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sennit.core.torch_private import foreach_div_, foreach_norm
from sennit.core.weights import Weight
from sennit.parallel.zero.apply import Storage

log = logging.getLogger("sennit")


@dataclass
class LossScale:
    """What the loss is multiplied by, so that fp16 gradients do not underflow."""

    value: float = 1.0
    growth_interval: int | None = None
    """Good steps after which it doubles. None keeps it fixed."""
    least: float = 1.0
    good_steps: int = 0

    @classmethod
    def for_precision(cls, precision: str) -> "LossScale":
        return cls(2.0**16, 2000) if precision == "fp16" else cls()

    def adapt(self, overflowed: bool) -> None:
        if self.growth_interval is None:
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, self.least)
        elif self.good_steps == self.growth_interval:
            self.value = self.value * 2
            self.good_steps = 0


class Updater:
    def __init__(
        self, weights: Sequence[Weight], storage: Storage, optimizer: Any, clip: float | None, scale: LossScale
    ) -> None:
        self.scale = scale
        self.steps = 0
        self.is_stepping = False
        self.paused: set[Weight] = set()
        """Trainable weights that are treated as frozen for now: they get no step, and do not count in the norm."""
        self.non_finite: list[str] = []
        """The weights whose gradients on this rank made the last skipped step be skipped."""
        self._stores = [storage.stores.get(weight) for weight in weights if weight.trainable]
        self._storage = storage
        self.optimizer = optimizer
        self.clip = clip

    def gradient_stats(self, device: torch.device) -> torch.Tensor:
        """This rank's share of the squared norm, then which weights it has a gradient for. Sum it over all ranks."""
        used = [store is not None and store.used and store.weight not in self.paused for store in self._stores]
        stats = torch.tensor([0, *used], dtype=torch.float64).to(device, non_blocking=True)
        stores = (store for store in self._storage.trainable if store.weight not in self.paused)
        owned = [store.gradient() for store in stores if store.weight.owned]
        # Under an offload some gradients are in host memory.
        for on_host in (False, True):
            if tensors := [tensor for tensor in owned if tensor.numel() and tensor.is_cpu == on_host]:
                stats[:1] += _squared_norm(tensors)
        return stats

    def clip_and_step(self, summed_stats: torch.Tensor) -> tuple[float, bool]:
        """Returns the norm, and whether the step was skipped. Afterwards there are no gradients."""
        squared_norm, *used = summed_stats.tolist()
        norm = math.sqrt(squared_norm) / self.scale.value
        skipped = not math.isfinite(norm)
        self._storage.release_gathered()
        if not skipped:
            # A weight that no rank has used gets no gradient, and so no decay and no momentum, as in one process.
            gradients = {}
            for store, users in zip(self._stores, used, strict=True):
                if store is not None and users and store.weight.master.numel():
                    gradients[store.weight.master] = store.gradient()
            clipping = max(1.0, (norm + 1e-6) / self.clip) if self.clip else 1.0
            self._step_optimizer(gradients, self.scale.value * clipping)
        self.scale.adapt(skipped)
        self.steps += 1
        if skipped:
            stores = self._storage.trainable
            self.non_finite = [store.weight.name for store in stores if not store.gradient().norm().isfinite()]
            scaling = f" The loss scale is now {self.scale.value:g}." if self.scale.growth_interval else ""
            log.warning("The gradient is not finite, so this step is skipped on all ranks.%s", scaling)
        self._storage.clear_gradients()
        self._storage.refresh()
        return norm, skipped

    def _step_optimizer(self, gradients: dict[torch.Tensor, torch.Tensor], divisor: float) -> None:
        for store in self._storage.trainable:
            store.weight.master.grad = gradients.get(store.weight.master)
        optimizer = self.optimizer
        is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
            group["fused"] for group in optimizer.param_groups
        )
        if divisor != 1 and gradients and is_fused_adam:
            # The fused step divides as it reads, which saves a pass over all gradients.
            # It copies the scale to each gradient's device without waiting, which is safe only from the host.
            device = min((gradient.device for gradient in gradients.values()), key=lambda each: each.type != "cpu")
            optimizer.grad_scale = torch.full((), divisor, device=device)
        elif divisor != 1 and gradients:
            foreach_div_(list(gradients.values()), divisor)
        self.is_stepping = True
        try:
            optimizer.step()
        finally:
            self.is_stepping = False
        vars(optimizer).pop("grad_scale", None)


def _squared_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:
        norms = torch.stack(foreach_norm(tensors))
    else:
        # Row by row, because the CPU's fp32 sum over millions of elements loses digits.
        norms = torch.cat([torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors])
    return norms.double().square().sum()
