"""Asks the plan, before any weight is read, for a layout or whether the given one fits."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from sennit.core.world import World
from sennit.errors import SennitError
from sennit.model.origin import find_origins
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.listing import layout_flags
from sennit.plan.search import best_layouts, estimate
from sennit.plan.workload import Speeds, Workload, parse_bytes, show_bytes
from sennit.train.settings import Job

log = logging.getLogger("sennit")


def fit(job: Job, model: Any, micro_batch: int | None, world: World) -> Job:
    """The job with its layout settled. Rank 0 decides for all."""
    options = replace(Options(**job.options.keywords(world.device.type)), micro_batch=micro_batch)
    choice: dict[str, Any] = {"micro_batch": micro_batch}
    with world.together():
        if world.rank == 0:
            task = _workload(job, options, world)
            origin, _ = next(iter(find_origins(model).values()))
            if job.settings.auto:
                (best,) = best_layouts(Anatomy(model, task, options, origin.usual_dtype), task, options, 1)
                print(f"Plan:  {layout_flags(best)}, with a peak of about {show_bytes(sum(best.memory))}", flush=True)
                choice = best.choice
            else:
                # A layout that is wrong gets its own refusal from the engine.
                with suppress(SennitError):
                    _warn_unless_it_fits(Anatomy(model, task, options, origin.usual_dtype), task, options)
    choice = world.gather_objects(choice)[0]
    return replace(job, settings=replace(job.settings, auto=False), options=replace(job.options, **choice))


def _workload(job: Job, options: Options, world: World) -> Workload:
    settings, device = job.settings, world.device
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    if settings.memory is not None:
        memory = parse_bytes(settings.memory)
    elif device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_here
    speeds = Speeds.usual(device.type, options.precision)
    return Workload(world.size, ranks_here, memory, settings.batch, settings.seq_len, device.type, speeds)


def _warn_unless_it_fits(anatomy: Anatomy, task: Workload, options: Options) -> None:
    needed = sum(estimate(anatomy, task, options).memory)
    if needed > task.memory:
        log.warning(
            "This layout will not fit: a rank needs about %s, and has %s. Use --auto, or see sennit plan.",
            *map(show_bytes, (needed, task.memory)),
        )
