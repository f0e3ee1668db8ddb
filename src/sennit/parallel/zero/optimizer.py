"""Points the user's optimizer at this rank's part of each weight."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sennit.core.weights import Weight
from sennit.core.world import World
from sennit.errors import ModelError
from sennit.optim import LeanAdamW, Muon

ELEMENT_WISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD")
COUNTERS = {"step": torch.Size(), "mu_product": torch.Size()}
"""What PyTorch's optimizers keep on the host, once for each weight."""


def check_optimizer(optimizer: Optimizer, parameters: Collection[torch.Tensor]) -> None:
    """`parameters` are the model's."""
    if not isinstance(optimizer, Optimizer):
        raise ModelError(f"The optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer.")
    name = type(optimizer).__name__
    if any(parameter not in parameters for group in optimizer.param_groups for parameter in group["params"]):
        raise ModelError(
            f"{name} has a parameter that is not the model's. Make the optimizer from the finished model's parameters."
        )
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ModelError(f"{name} needs a closure or sparse gradients, and gets neither here. Use AdamW or SGD.")


def check_cut_weights(optimizer: Optimizer, cut: Mapping[torch.Tensor, str]) -> None:
    """`cut` names the parameters of which this rank will hold only a part."""
    if not isinstance(optimizer, Muon) and (name := _needed_whole(optimizer, cut)):
        raise ModelError(
            f"{type(optimizer).__name__} does not treat each element alone, and this layout cuts {name}, on part of "
            "which it would give another result. Use AdamW or sennit.optim.Muon, or a layout that leaves the weight "
            "whole: zero=0, with tp=1 for a dense weight and ep=1 for a stack of experts."
        )


def check_reshaped_weights(optimizer: Optimizer, reshaped: Mapping[torch.Tensor, str]) -> None:
    if name := _needed_whole(optimizer, reshaped):
        raise ModelError(
            f"{type(optimizer).__name__} does not treat each element alone, and {name} becomes a stack with a matrix "
            "for each expert. Use AdamW, or leave the experts without adapters."
        )


def _has_known_step(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(getattr(torch.optim, name).step) for name in ELEMENT_WISE)


def _needed_whole(optimizer: Optimizer, names: Mapping[torch.Tensor, str]) -> str | None:
    """The first of these parameters that the optimizer would treat differently in another shape."""
    for group in optimizer.param_groups:
        among = [names[parameter] for parameter in group["params"] if parameter in names]
        if among and not _is_element_wise(optimizer, group):
            return among[0]
    return None


def _is_element_wise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if _has_known_step(optimizer) or isinstance(optimizer, LeanAdamW):
        return True
    # Large enough for optimizers that factor only big matrices.
    values = torch.randn(4, 160, 160, generator=torch.Generator().manual_seed(0))
    values *= torch.linspace(0.1, 2, 160)[:, None]
    try:
        whole, part = (_trial(optimizer, group, each)[0] for each in (values, values[:, :7, :5]))
        return torch.allclose(whole[:7, :5], part, 1e-4, 1e-6)
    except Exception:  # An optimizer that cannot be tried is not known to be safe.
        return False


def _trial(optimizer: Optimizer, group: dict[str, Any], values: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    """How far a copy of the optimizer moves `values[0]`, with the other values as gradients, and its state then."""
    trial = object.__new__(type(optimizer))
    trial.__dict__.update(vars(optimizer), state=defaultdict(dict))
    trial.__dict__.update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    parameter = nn.Parameter(values[0].clone())
    # A warm-up may have set the rate to zero, and then every optimizer looks the same.
    trial.param_groups = [copy.copy(group) | {"params": [parameter], "lr": 0.1}]
    with torch.random.fork_rng(devices=[]):
        for gradient in values[1:]:
            parameter.grad = gradient.clone()
            type(optimizer).step(trial)
    return parameter.detach() - values[0], trial.state[parameter]


def _find_counters(optimizer: Optimizer) -> dict[str, torch.Size]:
    """The state whose shape does not follow the weight's. A weight of an unusual shape shows which that is."""
    counters, values = dict[str, torch.Size](), torch.ones(2, 7, 11)
    for group in optimizer.param_groups:
        with suppress(Exception):  # Without a trial, only the shapes are left to go by.
            tensors = {k: v for k, v in _trial(optimizer, group, values)[1].items() if isinstance(v, torch.Tensor)}
            counters |= {key: value.shape for key, value in tensors.items() if value.shape != values.shape[1:]}
    return counters


def is_moment(optimizer: Optimizer, key: str, value: Any, shape: torch.Size) -> bool:
    """Whether this state of a weight or shard of `shape` is a moment: one value an element, sharded like the weight.

    The shape alone cannot tell: a counter of shape [1] looks like a moment on a rank that holds one element.
    """
    counters = vars(optimizer).get("_sennit_counters", COUNTERS)
    return isinstance(value, torch.Tensor) and value.shape == shape and counters.get(key) != shape


def rebind(optimizer: Optimizer, weights: Mapping[torch.Tensor, Weight], world: World) -> None:
    """The groups keep their number, order and identity, so a scheduler made earlier goes on working."""
    if any(weight.region.shape != weight.shape for weight in weights.values()) and not _has_known_step(optimizer):
        vars(optimizer)["_sennit_counters"] = COUNTERS | _find_counters(optimizer)
    vars(optimizer)["_sennit_weights"] = {weight.master: weight for weight in weights.values() if weight.held}
    vars(optimizer)["_sennit_world"] = world
    earlier = dict(optimizer.state)
    optimizer.state.clear()
    for group in optimizer.param_groups:
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and group["fused"] is group["foreach"] is None:
            group["fused"] = not group["differentiable"]
        kept = [index for index, parameter in enumerate(group["params"]) if weights[parameter].held]
        for parameter in (group["params"][index] for index in kept):
            if state := earlier.get(parameter):
                weight = weights[parameter]
                optimizer.state[weight.master] = {
                    key: _part(optimizer, group, weight, key, state[key]) for key in state if key != "remainder"
                }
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
