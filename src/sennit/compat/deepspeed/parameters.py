"""Below ZeRO 3 a DeepSpeed script sees whole, plain parameters at all times, and may write to them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.weights import Weight
from sennit.engine.rank_state import RankState
from sennit.errors import ModelError


class ScriptParameters:
    def __init__(self, state: RankState, originals: Mapping[tuple[nn.Module, str], nn.Parameter], stage: int) -> None:
        """`originals` are the parameters from before `parallelize`, by module and attribute."""
        self._state = state
        self._stage = stage
        self._weights = [weight for weight in state.weights if weight.held and weight.is_parameter]
        if stage < 3:
            state.keep_gathered()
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
        self._state.gather()
        for weight in (weight for weight in self._weights if weight.installed is not weight.master):
            for outer, inner in weight.region.boxes():
                seen = weight.installed[outer].to(weight.master.device)
                master = weight.master[inner]
                torch.where(seen == master.to(seen.dtype), master, seen, out=master)

    def _full_gradient(self, weight: Weight) -> torch.Tensor | None:
        if not (self._state.has_gradients and weight.trainable):
            return None
        part = self._state.gradient(weight).to(self._state.world.device)
        if self._stage == 0 or weight.gathered_shape is None:
            return part
        whole = part.new_zeros(weight.shape)
        weight.region.put(part, whole)
        return weight.replicas.all_reduce(whole)


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise ModelError(f"The loss uses {name} as it was before initialize. Take it from the model afterwards.")
