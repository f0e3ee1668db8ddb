"""What Sennit and stock transformers have in common: the config, the batches, the optimizer and the clock."""

import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

import torch
import transformers

from sennit.bench.result import Measurement
from sennit.bench.settings import BenchSettings
from sennit.core.memory import peak_memory
from sennit.core.world import World
from sennit.files.opening import read_config
from sennit.model.building.from_config import with_overrides
from sennit.plan.flops import tflops_per_rank
from sennit.probe.shrink import with_first_layers
from sennit.train.settings import parse_overrides

WARM_UP_STEPS = 2
"""The first step makes the optimizer's state, and runs the engine's trials. The second settles the allocator."""

Batch = dict[str, torch.Tensor]


def join() -> World:
    world = World.join()
    if world.rank:
        # Every rank would give the same warnings.
        transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    return world


def config_of(settings: BenchSettings) -> Any:
    config = read_config(settings.model, settings.trust_remote_code, {"revision": settings.revision})
    config = with_overrides(config, parse_overrides(settings.override))
    return config if settings.layers is None else with_first_layers(config, settings.layers)


def random_batch(settings: BenchSettings, vocabulary: int, step: int) -> Batch:
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(vocabulary, (settings.batch, settings.seq_len), generator=generator)
    return {"input_ids": ids, "labels": ids}


def adamw(model: torch.nn.Module) -> torch.optim.AdamW:
    # The usual eps is zero in fp16, where stock transformers would then route NaNs.
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, eps=1e-4, fused=True)


def time_steps(step: Callable[[Batch], object], settings: BenchSettings, vocabulary: int) -> list[float]:
    """The seconds of each step after the warm-up. `step` returns once the device has finished."""
    seconds = []
    for number in range(WARM_UP_STEPS + settings.steps):
        batch = random_batch(settings, vocabulary, number)
        started = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - started)
    return seconds[WARM_UP_STEPS:]


def summarise(
    world: World, settings: BenchSettings, flops: float, seconds: list[float], waits: list[float] | None
) -> Measurement:
    """A collective. Medians leave out a step that something else on the machine has disturbed."""
    mine = median(seconds), peak_memory(world.device), median(waits or [0.0])
    steps, peaks, all_waits = zip(*world.gather_objects(mine), strict=True)
    step = max(steps)
    speeds = settings.batch * settings.seq_len / step, tflops_per_rank(flops, step, world.size)
    return Measurement(step, *speeds, max(peaks), None if waits is None else fmean(all_waits))
