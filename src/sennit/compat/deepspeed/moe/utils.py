"""Tells experts' parameters from the others. Sennit needs no such groups, but scripts make them."""

from collections.abc import Sequence
from typing import Any

import torch

from sennit.errors import OptionError

ParamGroup = dict[str, Any]


def is_moe_param(param: torch.Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: ParamGroup | Sequence[ParamGroup], max_group_size: float | None = 178956971
) -> list[ParamGroup]:
    """The groups without their experts, then groups of experts by `ep_size`, of at most `max_group_size` elements."""
    groups = [param_groups] if isinstance(param_groups, dict) else param_groups
    if not isinstance(groups, list | tuple) or not all(isinstance(group, dict) for group in groups):
        raise OptionError("param_groups must be a dict, or a list of dicts, such as {'params': model.parameters()}.")
    dense = []
    sparse = []
    for group in groups:
        parameters = list(group["params"])
        dense.append(group | {"params": [parameter for parameter in parameters if not is_moe_param(parameter)]})
        experts = [parameter for parameter in parameters if is_moe_param(parameter)]
        for name in dict.fromkeys(parameter.group_name for parameter in experts):
            runs = _runs([parameter for parameter in experts if parameter.group_name == name], max_group_size)
            sparse += [group | {"name": name, "moe": True, "params": run} for run in runs]
    return dense + sparse


def _runs(parameters: list[torch.Tensor], limit: float | None) -> list[list[torch.Tensor]]:
    runs: list[list[torch.Tensor]] = []
    size = 0
    for parameter in parameters:
        size += parameter.numel()
        if not runs or (limit is not None and size > limit):
            runs.append([])
            size = parameter.numel()
        runs[-1].append(parameter)
    return runs
