"""The trainer's optimizer and its learning-rate schedule."""

import math

import torch

from sennit.train.settings import Settings


def build_optimizer(model: torch.nn.Module, settings: Settings) -> torch.optim.AdamW:
    decayed: list[torch.nn.Parameter] = []
    undecayed: list[torch.nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Stacked experts have biases of two dimensions.
            (undecayed if parameter.ndim < 2 or name.endswith("bias") else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=settings.lr, fused=True)


def learning_rate(step: int, settings: Settings) -> float:
    """The rate of a step, counted from 1: a linear rise, then a cosine that would reach zero one step past the end."""
    rising = round(settings.warmup * settings.steps)
    if step <= rising:
        return settings.lr * step / rising
    return settings.lr * (1 + math.cos(math.pi * (step - rising - 1) / (settings.steps - rising))) / 2
