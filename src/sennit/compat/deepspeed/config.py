"""Reads a DeepSpeed config. Each key is honoured, ignored because it cannot change the result, or refused."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sennit.errors import OptionError
from sennit.options import require_choice, require_count, require_number

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
OFFLOAD_KEYS = {
    "zero_optimization.offload_optimizer": "optimizer",
    "zero_optimization.cpu_offload": "optimizer",
    "zero_optimization.offload_param": "weights",
    "zero_optimization.cpu_offload_params": "weights",
}
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(BATCH_KEYS),
    "optimizer.type": None,
    "optimizer.params": {},
    "scheduler.type": None,
    "scheduler.params": {},
    "fp16.enabled": False,
    "fp16.auto_cast": False,
    "fp16.loss_scale": 0,
    "fp16.initial_scale_power": 16,
    "fp16.loss_scale_window": 1000,
    "fp16.hysteresis": 2,
    "fp16.consecutive_hysteresis": False,
    "fp16.min_loss_scale": 1,
    "bf16.enabled": False,
    "zero_optimization.stage": 0,
    **dict.fromkeys(OFFLOAD_KEYS),
    "gradient_clipping": 1.0,
    "steps_per_print": None,
    "dataloader_drop_last": False,
}
SECTIONS = ("optimizer", "scheduler", "fp16", "bf16", "zero_optimization")
# These choose speed, memory or logging. Sums are in fp32 whatever they say.
IGNORED = {
    "": "activation_checkpointing aio comet comms_logger communication_data_type csv_monitor data_types dump_state "
    "flops_profiler gradient_predivide_factor memory_breakdown prescale_gradients sparse_gradients tensorboard timers "
    "wall_clock_breakdown wandb zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
    "optimizer": "legacy_fusion",
    "bf16": "immediate_grad_update",
    "zero_optimization": "allgather_bucket_size allgather_partitions contiguous_gradients "
    "ignore_unused_parameters memory_efficient_linear overlap_comm reduce_bucket_size "
    "reduce_scatter round_robin_gradients stage3_gather_16bit_weights_on_model_save stage3_max_live_parameters "
    "stage3_max_reuse_distance stage3_param_persistence_threshold stage3_prefetch_bucket_size sub_group_size "
    "use_multi_rank_bucket_allreduce zero_hpz_partition_size",
}
# Switching off a feature that is not here asks for nothing. These are on unless a config says otherwise.
ON_BY_DEFAULT = ("managed_gradient_accumulation", "bf16.check_grad_overflow", "zero_optimization.compute_grad_norm")

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    """Every key of `DEFAULTS`, with the batch sizes worked out."""
    ignored: list[str]

    @classmethod
    def read(cls, source: ConfigSource, ranks: int) -> "Config":
        values = dict(DEFAULTS)
        ignored = []
        for key, value in _flatten(_load(source)).items():
            section, _, name = key.rpartition(".")
            if key in DEFAULTS:
                values[key] = DEFAULTS[key] if value is None else value
            elif name in IGNORED.get(section, "").split():
                ignored.append(key)
            elif _is_on(value) != (key in ON_BY_DEFAULT):
                raise OptionError(
                    f"The DeepSpeed config has {key}={value!r}, which Sennit does not honour and which could change "
                    "the result. Remove it, or check its spelling."
                )
        _check(values)
        return cls(values | _batch_sizes(values, ranks), ignored)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @property
    def offload(self) -> list[str]:
        """As in DeepSpeed, the optimizer's needs ZeRO and the weights' needs stage 3. NVMe counts as host memory."""
        stage = self["zero_optimization.stage"]
        kinds = []
        for key, kind in OFFLOAD_KEYS.items():
            is_on = self[key].get("device", "none") != "none" if isinstance(self[key], Mapping) else self[key]
            kinds += [kind] if is_on and stage >= (3 if kind == "weights" else 1) else []
        return kinds

    @property
    def precision(self) -> str:
        return next((name for name in ("fp16", "bf16") if self[f"{name}.enabled"]), "fp32")


def _load(source: ConfigSource) -> Mapping[str, Any]:
    config: Any = source
    if isinstance(source, str | os.PathLike):
        try:
            config = json.loads(Path(source).read_text())
        except (OSError, ValueError) as error:
            raise OptionError(f"The config {source} cannot be read: {error}. Pass a JSON file or a dict.") from error
    if not isinstance(config, Mapping):
        raise OptionError(f"The config is {config!r}. Pass a dict, or a JSON file with one, as config=.")
    return config


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        key = "bf16" if key == "bfloat16" else str(key)
        if key not in SECTIONS:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        elif value is not None:
            raise OptionError(f"{key}={value!r} in the config must be a dict of settings.")
    return flat


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(value.get("enabled", value))
    return value is not False and value is not None


def _check(values: dict[str, Any]) -> None:
    for key, default in DEFAULTS.items():
        if isinstance(default, bool):
            require_choice(key, values[key], (True, False))
        elif isinstance(default, dict) and not isinstance(values[key], Mapping):
            raise OptionError(f"{key}={values[key]!r} in the config must be a dict of settings.")
    for key in (*BATCH_KEYS, "steps_per_print", "fp16.loss_scale_window"):
        if values[key] is not None:
            require_count(key, values[key])
    for key in ("gradient_clipping", "fp16.loss_scale", "fp16.initial_scale_power", "fp16.hysteresis"):
        require_number(key, values[key], allow_zero=True)
    require_number("fp16.min_loss_scale", values["fp16.min_loss_scale"])
    require_choice("zero_optimization.stage", values["zero_optimization.stage"], (0, 1, 2, 3))
    if values["fp16.enabled"] and values["bf16.enabled"]:
        raise OptionError("The config enables both fp16 and bf16. Enable one.")


def _batch_sizes(values: dict[str, Any], ranks: int) -> dict[str, int]:
    whole, micro, steps = (values[key] for key in BATCH_KEYS)
    if whole is None and micro is None:
        raise OptionError(f"The config has no batch size. Give {BATCH_KEYS[0]} or {BATCH_KEYS[1]}.")
    steps = steps or (whole // (micro * ranks) if whole and micro else 1)
    micro = micro or whole // (steps * ranks)
    if whole not in (None, micro * steps * ranks):
        given = ", ".join(f"{key}={values[key]}" for key in BATCH_KEYS if values[key])
        raise OptionError(
            f"The batch sizes do not fit: {given}, on {ranks} ranks. "
            f"Make {BATCH_KEYS[0]} equal to {BATCH_KEYS[1]} * {BATCH_KEYS[2]} * ranks."
        )
    return dict(zip(BATCH_KEYS, (micro * steps * ranks, micro, steps), strict=True))
