"""Refuses an optimizer that would give another result in this layout than in one process."""

from collections.abc import Collection, Mapping

import torch
from torch.optim import Optimizer

from sennit.errors import ModelError
from sennit.optim import Muon
from sennit.probe.optimizer import is_element_wise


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


def _needed_whole(optimizer: Optimizer, names: Mapping[torch.Tensor, str]) -> str | None:
    """The first of these parameters that the optimizer would treat differently in another shape."""
    for group in optimizer.param_groups:
        among = [names[parameter] for parameter in group["params"] if parameter in names]
        if among and not is_element_wise(optimizer, group):
            return among[0]
    return None
