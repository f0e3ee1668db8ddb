"""The trainer's optimizer and its learning-rate schedule."""

import math
from collections import defaultdict
from typing import Any

import torch

from sennit.optim import LeanAdamW, Muon
from sennit.optim.muon import hidden_matrices
from sennit.train.settings import Settings


def build_optimizer(model: torch.nn.Module, settings: Settings, precision: str) -> torch.optim.Optimizer:
    is_muon = settings.optimizer == "muon"
    matrices = hidden_matrices(model) if is_muon else set()
    groups = defaultdict[tuple[bool, bool], list[torch.nn.Parameter]](list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Stacked experts have biases of two dimensions.
            groups[parameter.ndim > 1 and not name.endswith("bias"), parameter in matrices].append(parameter)
    filled: list[dict[str, Any]] = [
        {"params": groups[decays, use_muon], "decays": decays} | ({"use_muon": use_muon} if is_muon else {})
        for decays, use_muon in sorted(groups, reverse=True)
    ]
    if is_muon:
        return Muon(
            filled,
            settings.peak_rate,
            adjust_lr_fn="match_rms_adamw",
            precision="fp32" if precision == "fp32" else "bf16",
        )
    if settings.optimizer == "lean-adamw":
        return LeanAdamW(filled, lr=settings.peak_rate)
    return torch.optim.AdamW(filled, lr=settings.peak_rate, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, lr: float, settings: Settings) -> None:
    """Called before each step, so that the run's options count rather than those that a checkpoint brings back."""
    for group in optimizer.param_groups:
        group.update(lr=lr, weight_decay=settings.weight_decay if group["decays"] else 0.0)
        group.update(betas=(settings.adam_beta1, settings.adam_beta2), eps=settings.adam_epsilon)


def learning_rate(step: int, steps: int, settings: Settings) -> float:
    """The rate of a step, counted from 1: a linear rise, then a fall to the floor one step past the end."""
    rising = round(settings.warmup * steps) if settings.warmup_steps is None else settings.warmup_steps
    if step <= rising:
        return settings.peak_rate * step / rising
    by_schedule = {"constant": 0, "wsd": round(settings.cooldown * steps)}
    falling = min(steps - rising, by_schedule.get(settings.lr_schedule, steps))
    fallen = max(0, step - 1 - (steps - falling))
    height = settings.peak_rate - settings.min_lr
    if not fallen:
        return settings.peak_rate
    if settings.lr_schedule == "cosine":
        return settings.min_lr + height * (1 + math.cos(math.pi * fallen / falling)) / 2
    return settings.min_lr + height * (1 - fallen / falling)
