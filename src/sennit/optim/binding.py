"""Points the user's optimizer at this rank's part of each weight.

The optimizer object stays the same. Its parameters become the plain tensors that hold this rank's master weights, and
any state that it has already is cut to match.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from sennit.core.weights import Weight
from sennit.core.world import World

COUNTERS = {"step": torch.Size(), "mu_product": torch.Size()}
"""What PyTorch's optimizers keep on the host, once for each weight."""


def is_moment(optimizer: Optimizer, key: str, value: Any, shape: torch.Size) -> bool:
    """Whether this state of a weight or shard of `shape` is a moment: one value an element, sharded like the weight.

    The shape alone cannot tell: a counter of shape [1] looks like a moment on a rank that holds one element.
    """
    counters = vars(optimizer).get("_sennit_counters", COUNTERS)
    return isinstance(value, torch.Tensor) and value.shape == shape and counters.get(key) != shape


def rebind(
    optimizer: Optimizer, weights: Mapping[torch.Tensor, Weight], world: World, counters: Mapping[str, torch.Size]
) -> None:
    """The groups keep their number, order and identity, so a scheduler made earlier goes on working.

    `counters` are the optimizer's own beside `COUNTERS`: the state whose shape does not follow the weight's.
    """
    vars(optimizer)["_sennit_counters"] = {**COUNTERS, **counters}
    vars(optimizer)["_sennit_weights"] = {weight.master: weight for weight in weights.values() if weight.held}
    vars(optimizer)["_sennit_world"] = world
    earlier = dict(optimizer.state)
    optimizer.state.clear()
    for group in optimizer.param_groups:
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and group["fused"] is group["foreach"] is None:
            group["fused"] = not group["differentiable"]
        kept = [index for index, parameter in enumerate(group["params"]) if weights[parameter].held]
        for index in kept:
            weight = weights[group["params"][index]]
            for key, value in earlier.get(group["params"][index], {}).items():
                # LeanAdamW's remainder is the low half of a master weight, which the store has made anew.
                if key != "remainder":
                    optimizer.state[weight.master][key] = _part(optimizer, group, weight, key, value)
        group["params"][:] = [weights[group["params"][index]].master for index in kept]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in kept]


def moments_of(optimizer: Optimizer, master: torch.Tensor) -> list[torch.Tensor]:
    state = sorted(optimizer.state.get(master, {}).items())
    return [value for key, value in state if is_moment(optimizer, key, value, master.shape)]


def state_device(group: Mapping[str, Any], weight: Weight, key: str) -> torch.device:
    """PyTorch keeps its counters on the host, unless the step runs on the device alone."""
    on_host = key in COUNTERS and not (group.get("fused") or group.get("capturable"))
    return torch.device("cpu") if on_host else weight.master.device


def _part(optimizer: Optimizer, group: dict[str, Any], weight: Weight, key: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not is_moment(optimizer, key, value, weight.shape):
        return value.to(state_device(group, weight, key))
    if value.is_meta:
        # Adagrad makes its sums when it is built, so for a model without values they have none.
        return torch.full_like(weight.master, group.get("initial_accumulator_value", 0))
    part = torch.empty_like(weight.master, dtype=torch.float32, requires_grad=False)
    weight.region.take(value, part)
    return part
