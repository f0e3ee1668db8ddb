"""The optimizer, the schedule and the loss scale that a DeepSpeed config describes, with DeepSpeed's defaults."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sennit.compat.deepspeed.config import Config
from sennit.engine.update import LossScale
from sennit.errors import OptionError
from sennit.options import require_choice, require_count

Rates = float | list[float]


def make_optimizer(config: Config, parameters: Any) -> Optimizer:
    name = config["optimizer.type"]
    settings = dict(config["optimizer.params"])
    kind = _find(torch.optim, Optimizer, name)
    if kind is None:
        raise OptionError(f"optimizer.type={name!r} is not here. Name one of torch.optim, or pass optimizer=.")
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        # DeepSpeed's "Adam" decays as AdamW does, unless told not to, and by default neither decays at all.
        if settings.pop("adam_w_mode", True):
            kind = torch.optim.AdamW
        if not settings.pop("torch_adam", False):
            settings.setdefault("weight_decay", 0.0)
        if settings.get("bias_correction") is True:
            del settings["bias_correction"]
    return _build("optimizer", kind, parameters, settings)


def make_scheduler(config: Config, optimizer: Optimizer) -> LRScheduler:
    name = config["scheduler.type"]
    kinds = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
    kind = kinds.get(str(name)) or _find(torch.optim.lr_scheduler, LRScheduler, name)
    if kind is None:
        raise OptionError(
            f"scheduler.type={name!r} is not here. "
            f"Use {', '.join(kinds)} or one of torch.optim.lr_scheduler, or pass lr_scheduler=."
        )
    return _build("scheduler", kind, optimizer, config["scheduler.params"])


def _find(module: Any, base: type, name: object) -> type | None:
    kinds = {key.lower(): kind for key, kind in vars(module).items() if isinstance(kind, type) and kind is not base}
    kind = kinds.get(str(name).lower())
    return kind if kind and issubclass(kind, base) else None


def _build(section: str, kind: Callable[..., Any], subject: Any, settings: dict[str, Any]) -> Any:
    try:
        return kind(subject, **settings)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{section}.params={settings} cannot be used: {error}. Change or remove that.") from error


class WarmupLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
    ) -> None:
        require_count("warmup_num_steps", warmup_num_steps)
        require_choice("warmup_type", warmup_type, ("log", "linear"))
        rates = [group["lr"] for group in optimizer.param_groups]
        ends = (warmup_min_lr, rates if warmup_max_lr is None else warmup_max_lr)
        lows, highs = (end if isinstance(end, list | tuple) else [end] * len(rates) for end in ends)
        self.ranges = [(low, high) for low, high, _ in zip(lows, highs, rates, strict=True)]
        self.warmup = max(2, warmup_num_steps)
        self.is_linear = warmup_type == "linear"
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        # DeepSpeed starts counting after the first update.
        level = 0.0 if self.last_epoch == 0 else self._level(self.last_epoch - 1)
        return [low + (high - low) * level for low, high in self.ranges]

    def _level(self, step: int) -> float:
        if step >= self.warmup:
            return 1.0
        return step / self.warmup if self.is_linear else math.log(step + 1, self.warmup)


class WarmupDecayLR(WarmupLR):
    def __init__(self, optimizer: Optimizer, total_num_steps: int, warmup_max_lr: Rates = 1e-3, **warmup: Any) -> None:
        require_count("total_num_steps", total_num_steps)
        self.total = total_num_steps
        super().__init__(optimizer, warmup_max_lr=warmup_max_lr, **warmup)

    def _level(self, step: int) -> float:
        if step < self.warmup:
            return super()._level(step)
        return max(0, self.total - step) / max(1, self.total - self.warmup)


class WarmupCosineLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
    ) -> None:
        require_count("total_num_steps", total_num_steps)
        self.total = total_num_steps
        self.first = warmup_min_ratio
        self.last = cos_min_ratio
        super().__init__(optimizer, warmup_num_steps=warmup_num_steps, warmup_type=warmup_type)

    def _level(self, step: int) -> float:
        if step < self.warmup:
            return self.first + (1 - self.first) * super()._level(step)
        progress = min(1, (step + 1 - self.warmup) / max(1, self.total - self.warmup))
        return self.last + (1 - self.last) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class PatientScale(LossScale):
    """Halves only from the `hysteresis`-th overflow since it last grew."""

    hysteresis: int = 1
    forgives: bool = False
    """Whether any good step forgets the overflows."""
    overflows: int = 0

    def adapt(self, overflowed: bool) -> None:
        before = self.value
        super().adapt(overflowed)
        if overflowed:
            # DeepSpeed's window opens after the first good step.
            self.overflows = self.overflows + 1
            self.good_steps = -1
            if self.overflows < self.hysteresis:
                self.value = before
        elif self.forgives or self.value > before:
            self.overflows = 0


def make_loss_scale(config: Config) -> LossScale:
    if config["fp16.loss_scale"]:
        return LossScale(float(config["fp16.loss_scale"]))
    return PatientScale(
        value=2.0 ** config["fp16.initial_scale_power"],
        growth_interval=config["fp16.loss_scale_window"],
        least=config["fp16.min_loss_scale"],
        good_steps=-1,
        hysteresis=config["fp16.hysteresis"],
        forgives=config["fp16.consecutive_hysteresis"],
    )
