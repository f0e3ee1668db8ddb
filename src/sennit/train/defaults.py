"""Settles the options that the user has left out: from the stored run, or else from the method."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sennit.core.layout import Layout
from sennit.errors import OptionError
from sennit.train.settings import DEFAULT_BATCH, Job

FULL_RATE, FROM_SCRATCH_RATE, LORA_RATE, FULL_DPO_RATE, LORA_DPO_RATE = 2e-5, 3e-4, 2e-4, 1e-6, 1e-5
"""docs/performance.md has the measurements behind these."""
LONG_RUN_STEPS, MOST_BOOST = 800, 10
KEPT_IN_IDENTITY = ("batch", "seq_len", "lr", "optimizer")


def with_stored_values(job: Job, identity: Mapping[str, Any], options: Mapping[str, Any]) -> Job:
    """A resumed run keeps what it started with, whatever the defaults are by now."""
    stored = {name: identity[name] for name in KEPT_IN_IDENTITY} | {"export_dtype": options.get("export_dtype")}
    left_out: Any = {name: value for name, value in stored.items() if getattr(job.settings, name) is None}
    return replace(job, settings=replace(job.settings, **left_out))


def with_defaults(job: Job, is_new: bool) -> Job:
    """All but the rate, which waits for the number of steps, and the length, which the data gives."""
    settings = job.settings
    defaults: dict[str, Any] = {"batch": DEFAULT_BATCH, "export_dtype": "source"}
    if not settings.auto:
        defaults["optimizer"] = "adamw"
    if is_new and settings.steps is None:
        defaults["epochs"] = 1.0
    left_out = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(job, settings=replace(settings, **left_out))


def with_rate(job: Job, is_adapter: bool, steps: int) -> Job:
    if job.settings.lr is not None:
        return job
    if job.data.objective == "dpo":
        rate = LORA_DPO_RATE if is_adapter else FULL_DPO_RATE
    elif is_adapter and not job.settings.trainable:
        # An adapter starts from zero, and in a short run has few steps to grow in.
        rate = LORA_RATE * min(MOST_BOOST, max(1, math.sqrt(LONG_RUN_STEPS / steps)))
    else:
        rate = FROM_SCRATCH_RATE if job.settings.from_scratch else FULL_RATE
    return replace(job, settings=replace(job.settings, lr=float(f"{rate:.2g}")))


def require_busy_ranks(job: Job, ranks: int) -> None:
    """For the default batch. It cannot follow the layout, since the result would then follow it too."""
    rows_in_each = 2 if job.data.objective == "dpo" else 1
    rows_in_pass = job.options.micro_batch or job.options.rows_together
    data_ranks = Layout.of(ranks, job.options).dp
    if math.ceil(DEFAULT_BATCH * rows_in_each / rows_in_pass) < data_ranks:
        filling = data_ranks * rows_in_pass // rows_in_each
        raise OptionError(
            f"The default batch of {DEFAULT_BATCH} would leave some of the {data_ranks} data ranks idle. "
            f"Give --batch {filling}, or a multiple of it."
        )
