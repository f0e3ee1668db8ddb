"""Asks the plan, before any weight is read, for a layout or whether the given one fits."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from sennit.core.memory import host_memory
from sennit.core.weights import DTYPES
from sennit.core.world import World
from sennit.errors import SennitError
from sennit.model.origin import find_origins
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.listing import layout_flags
from sennit.plan.search import best_layouts, estimate, savings
from sennit.plan.workload import Speeds, Workload, parse_bytes, show_bytes
from sennit.train.settings import Job

log = logging.getLogger("sennit")


def fit(job: Job, model: Any, micro_batch: int | None, world: World, has_images: bool, teacher: Any) -> Job:
    """The job with its layout settled. Rank 0 decides for all."""
    options = replace(Options(**job.options.keywords(world.device.type)), micro_batch=micro_batch)
    settings, choice = job.settings, dict[str, Any](micro_batch=micro_batch)
    optimizer: Any = settings.optimizer
    with world.together():
        if world.rank == 0:
            rows = settings.batch * (2 if job.data.objective == "dpo" else 1)
            task = workload_here(world, options, settings.memory, rows, settings.seq_len)
            on_host = parse_bytes(settings.host_memory) if settings.host_memory else host_memory()
            task = replace(task, host_memory=on_host, has_images=has_images, generates=bool(settings.sample_prompts))
            task = replace(task, objective=job.data.objective)
            if teacher is not None:
                # The plan knows one model. The teacher's weights are taken to be spread evenly.
                size = sum(each.numel() for each in teacher.parameters()) * DTYPES[options.precision].itemsize
                task = replace(task, memory=max(1, task.memory - size // world.size))
            origin, _ = next(iter(find_origins(model).values()))
            if settings.auto:
                anatomy, ways = (
                    Anatomy(model, task, options, origin.usual_dtype),
                    savings(task, optimizer, options.offload or None),
                )
                (best,) = best_layouts(anatomy, task, options, 1, ways)
                print(f"Plan:  {layout_flags(best)}, with a peak of about {show_bytes(sum(best.memory))}", flush=True)
                choice, optimizer = best.choice, best.step.optimizer
            else:
                # A layout that is wrong gets its own refusal from the engine.
                with suppress(SennitError):
                    _warn_unless_it_fits(Anatomy(model, task, options, origin.usual_dtype), task, options, optimizer)
    choice, optimizer = world.gather_objects((choice, optimizer))[0]
    settings = replace(settings, auto=False, optimizer=optimizer)
    return replace(job, settings=settings, options=replace(job.options, **choice))


def workload_here(world: World, options: Options, given_memory: str | None, batch: int, seq_len: int) -> Workload:
    device, ranks_here = world.device, int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    if given_memory is not None:
        memory = parse_bytes(given_memory)
    elif device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = host_memory() // ranks_here
    speeds = Speeds.usual(device.type, options.precision)
    return Workload(world.size, ranks_here, memory, batch, seq_len, device.type, speeds)


def _warn_unless_it_fits(anatomy: Anatomy, task: Workload, options: Options, optimizer: str) -> None:
    needed = sum(estimate(anatomy, task, options, optimizer).memory)
    if needed > task.memory:
        log.warning(
            "This layout will not fit: a rank needs about %s, and has %s. Use --auto, or see sennit plan.",
            *map(show_bytes, (needed, task.memory)),
        )
