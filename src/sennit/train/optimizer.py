"""The trainer's optimizer and its learning-rate schedule."""

import math

import torch

from sennit.optim import LeanAdamW
from sennit.train.settings import Settings


def build_optimizer(model: torch.nn.Module, settings: Settings) -> torch.optim.Optimizer:
    groups: dict[bool, list[torch.nn.Parameter]] = {True: [], False: []}  # By whether they decay.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Stacked experts have biases of two dimensions.
            groups[parameter.ndim > 1 and not name.endswith("bias")].append(parameter)
    filled = [{"params": parameters, "decays": decays} for decays, parameters in groups.items() if parameters]
    if settings.optimizer == "lean-adamw":
        return LeanAdamW(filled, lr=settings.lr)
    return torch.optim.AdamW(filled, lr=settings.lr, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, lr: float, weight_decay: float) -> None:
    """Called before each step, so that the run's options count rather than those that a checkpoint brings back."""
    for group in optimizer.param_groups:
        group.update(lr=lr, weight_decay=weight_decay if group["decays"] else 0.0)


def learning_rate(step: int, steps: int, settings: Settings) -> float:
    """The rate of a step, counted from 1: a linear rise, then a cosine that would reach zero one step past the end."""
    rising = round(settings.warmup * steps)
    if step <= rising:
        return settings.lr * step / rising
    return settings.lr * (1 + math.cos(math.pi * (step - rising - 1) / (steps - rising))) / 2
