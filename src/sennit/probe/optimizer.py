"""Trials of the user's optimizer, on a copy of it that has one small weight."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sennit.optim import LeanAdamW
from sennit.probe.rule import Unfit, attempt, trial

ELEMENT_WISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD")


@trial
def is_element_wise(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """If so, a rank may update its shard of a weight without the rest."""
    if _has_known_step(optimizer) or isinstance(optimizer, LeanAdamW):
        return
    # Large enough for optimizers that factor only big matrices.
    values = torch.randn(4, 160, 160, generator=torch.Generator().manual_seed(0))
    values *= torch.linspace(0.1, 2, 160)[:, None]
    whole, _ = _take_steps(optimizer, group, values)
    part, _ = _take_steps(optimizer, group, values[:, :7, :5])
    if not torch.allclose(whole[:7, :5], part, 1e-4, 1e-6):
        raise Unfit("a part of a weight moves otherwise when it is alone")


def find_counters(optimizer: Optimizer) -> dict[str, torch.Size]:
    """The state whose shape does not follow the weight's. A weight of an unusual shape shows which that is.

    Where this cannot run, neither can `is_element_wise`, and so that group's weights are not cut.
    """
    if _has_known_step(optimizer):
        return {}
    counters = {}
    values = torch.ones(2, 7, 11)
    for group in optimizer.param_groups:
        if steps := attempt(_take_steps, optimizer, group, values):
            _, state = steps.evidence
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape != values.shape[1:]:
                    counters[key] = value.shape
    return counters


def _has_known_step(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(getattr(torch.optim, name).step) for name in ELEMENT_WISE)


def _take_steps(optimizer: Optimizer, group: dict[str, Any], values: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """How far a copy of the optimizer moves `values[0]`, with the other values as gradients, and its state then."""
    twin = object.__new__(type(optimizer))
    twin.__dict__.update(vars(optimizer), state=defaultdict(dict))
    twin.__dict__.update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    parameter = nn.Parameter(values[0].clone())
    # A warm-up may have set the rate to zero, and then every optimizer looks the same.
    twin.param_groups = [copy.copy(group) | {"params": [parameter], "lr": 0.1}]
    with torch.random.fork_rng(devices=[]):
        for gradient in values[1:]:
            parameter.grad = gradient.clone()
            type(optimizer).step(twin)
    return parameter.detach() - values[0], twin.state[parameter]
