"""Asks the plan, before any weight is read, for a layout or whether the given one fits."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from sennit.core.memory import host_memory
from sennit.core.weights import DTYPES
from sennit.core.world import World
from sennit.data.mix import Mix
from sennit.errors import LayoutError, OptionError, SennitError
from sennit.model.origin import find_origins
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.listing import layout_flags
from sennit.plan.search import Estimate, best_layouts, estimate, savings
from sennit.plan.workload import USABLE, Speeds, Workload, parse_bytes, show_bytes
from sennit.train.settings import Job

log = logging.getLogger("sennit")
SHORTEST_POWER = 7


def fit(
    job: Job, model: Any, micro_batch: int | None, world: World, corpus: Mix, teacher: Any, has_default_batch: bool
) -> Job:
    """The job with its layout settled. Rank 0 decides for all."""
    options = replace(Options(**job.options.keywords(world.device.type)), micro_batch=micro_batch)
    settings, choice = job.settings, dict[str, Any](micro_batch=micro_batch)
    optimizer: Any = settings.optimizer
    with world.together():
        if world.rank == 0:
            rows = settings.batch_size * (2 if job.data.objective == "dpo" else 1)
            task = workload_here(world, options, settings.memory, rows, settings.seq_len or corpus.longest_sequence)
            has_images = corpus.target.processor is not None
            on_host = parse_bytes(settings.host_memory) if settings.host_memory else host_memory()
            task = replace(task, host_memory=on_host, has_images=has_images, generates=bool(settings.sample_prompts))
            task = replace(task, objective=job.data.objective, fills_ranks=has_default_batch)
            if teacher is not None:
                # The plan knows one model. The teacher's weights are taken to be spread evenly.
                size = sum(each.numel() for each in teacher.parameters()) * DTYPES[options.precision].itemsize
                task = replace(task, memory=max(1, task.memory - size // world.size))
            origin, _ = next(iter(find_origins(model).values()))

            def anatomy_of(task: Workload) -> Anatomy:
                return Anatomy(model, task, options, origin.usual_dtype)

            if settings.auto:
                ways = savings(task, optimizer, options.offload or None)
                best = _first_choice(
                    lambda task: best_layouts(anatomy_of(task), task, options, 1, ways)[0], task, corpus
                )
                print(f"Plan:  {layout_flags(best)}, with a peak of about {show_bytes(sum(best.memory))}", flush=True)
                choice, optimizer = best.choice, best.step.optimizer
            else:
                choice["micro_batch"] = _fitting_micro_batch(anatomy_of, task, options, optimizer, corpus)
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


def _first_choice(plan: Callable[[Workload], Estimate], task: Workload, corpus: Mix) -> Estimate:
    try:
        return plan(task)
    except LayoutError:

        def fits(shorter: Workload) -> bool:
            with suppress(LayoutError):
                return bool(plan(shorter))
            return False

        _refuse_longest_row(fits, task, corpus)
        raise


def _fitting_micro_batch(
    anatomy_of: Callable[[Workload], Anatomy], task: Workload, options: Options, optimizer: str, corpus: Mix
) -> int | None:
    """The one that was asked for, which may be none. If the default would not fit, the largest that does."""

    def needed(anatomy: Anatomy, task: Workload, rows: int | None) -> int:
        return sum(estimate(anatomy, task, replace(options, micro_batch=rows), optimizer).memory)

    try:
        anatomy = anatomy_of(task)
        as_asked = needed(anatomy, task, options.micro_batch)
    except SennitError:  # A layout that is wrong gets its own refusal from the engine.
        return options.micro_batch
    if as_asked <= USABLE * task.memory:
        return options.micro_batch
    if options.micro_batch is None and not anatomy.couples_rows:
        runs = task.batch // options.rows_together
        for rows in (options.rows_together * (runs >> halvings) for halvings in range(1, runs.bit_length())):
            if needed(anatomy, task, rows) <= USABLE * task.memory:
                return rows
    least = options.micro_batch or options.rows_together
    if needed(anatomy, task, least) > task.memory:
        _refuse_longest_row(lambda task: needed(anatomy_of(task), task, least) <= USABLE * task.memory, task, corpus)
        log.warning(
            "This layout will not fit: a rank needs about %s, and has %s. Use --auto, or see sennit plan.",
            *map(show_bytes, (as_asked, task.memory)),
        )
        return options.micro_batch
    return least if as_asked > task.memory else options.micro_batch


def _refuse_longest_row(fits: Callable[[Workload], bool], task: Workload, corpus: Mix) -> None:
    """Raises if the length came from the data, and a shorter one would fit. That row may come hours into a run."""
    lengths = (2**power for power in reversed(range(SHORTEST_POWER, (task.seq_len - 1).bit_length())))
    for length in lengths if corpus.target.seq_len is None else ():
        if fits(replace(task, seq_len=length)):
            raise OptionError(
                f"A sequence of {task.seq_len:,} tokens, which the longest row needs, does not fit in "
                f"{show_bytes(task.memory)}. --seq-len {length} would, and loses {corpus.answers_lost(length):.1%} of "
                "the answers' tokens. To keep them all, add --recompute or --auto, or share out each row with --cp."
            )
