"""Below ZeRO 3 a DeepSpeed script sees whole, plain parameters at all times, and may write to them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.weights import Weight
from sennit.engine.step import Step
from sennit.errors import ModelError
from sennit.parallel.zero.stores import ShardedStore


class ScriptParameters:
    def __init__(self, step: Step, originals: Mapping[tuple[nn.Module, str], nn.Parameter], stage: int) -> None:
        """`originals` are the parameters from before `parallelize`, by module and attribute."""
        self._step, self._stage = step, stage
        self._weights = [weight for weight in step.blueprint.weights if weight.held and weight.is_parameter]
        self.have_gradients = False
        if stage < 3:
            step.storage.keep_gathered()
        for weight in self._weights:
            original: Any = originals[weight.slots[0]]
            original._read_full_gradient = partial(self._full_gradient, weight)
            vars(weight.installed).update(vars(original))
            # A script may still hold the original. It shows the live values, and its own memory is freed.
            original.data = weight.installed.data if stage < 3 else original.new_empty(0)
            if weight.trainable:
                original.register_hook(partial(_refuse_gradient, weight.name))

    @torch.no_grad()
    def adopt_writes(self) -> None:
        """Carries what the script has loaded or written into the master values, which the optimizer works on."""
        if self._stage == 3:
            return
        self._step.storage.gather()
        for weight in (weight for weight in self._weights if weight.installed is not weight.master):
            for outer, inner in weight.region.boxes():
                seen, master = weight.installed[outer].to(weight.master.device), weight.master[inner]
                torch.where(seen == master.to(seen.dtype), master, seen, out=master)

    def _full_gradient(self, weight: Weight) -> torch.Tensor | None:
        if not (self.have_gradients and weight.trainable):
            return None
        self._step.storage.finish_sums()
        store = self._step.storage.stores[weight]
        part = store.gradient().to(self._step.device) / self._step.updater.scale.value
        if self._stage == 0 or not isinstance(store, ShardedStore):
            return part
        whole = part.new_zeros(weight.shape)
        weight.region.put(part, whole)
        return weight.replicas.all_reduce(whole)


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise ModelError(f"The loss uses {name} as it was before initialize. Take it from the model afterwards.")
