"""What the ranks of the step benchmark do: find each contender's best setting, and then time them in turn."""

import gc
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import slow_link
import torch
import torch.distributed as dist
import transformers
import workloads
from contenders import Case, Contender, Step, contenders_of
from layout_memory import PeakMemory
from results import Race, label

FAR_BEHIND = 1.15
"""A setting that takes this many times as long as the best gets no second try."""
FIRST_ROUND = 5
"""The batches before this one are for warming up and for the search."""
PRODUCTS = "products"


class Plan(NamedTuple):
    case: Case
    rounds: int
    settings: dict[str, dict[str, str] | None]
    """Who takes part, and with which setting. None asks for a search."""
    fine: Race | None
    """The plain job on the same model, whose search shortens this one."""
    link_rate: float | None


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def timed(run: Callable[..., Any], *inputs: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    run(*inputs)
    return slowest(time.perf_counter() - start)


def start(contender: Contender, case: Case, setting: dict[str, str]) -> tuple[Step, dict[str, Any]]:
    """Builds a contender and takes its first step."""
    gc.collect()
    before = PeakMemory().start
    step = contender.make(case, **setting)
    loss, norm = step(case.job.batch(0))
    mean = torch.tensor([loss / workloads.RANKS])
    dist.all_reduce(mean)
    held = PeakMemory().start - before
    return step, {"setting": setting, "first_loss": mean.item(), "first_norm": norm, "held_bytes": held}


def search(name: str, contender: Contender, plan: Plan) -> tuple[Step, dict[str, Any]]:
    """Varies one keyword at a time, and keeps the value that is fastest."""
    job, known = plan.case.job, plan.fine.contenders.get(name, {}) if plan.fine else {}
    setting = known.get("setting", {key: values[0] for key, values in contender.choices.items()})
    seconds_in_fine, tried = known.get("tried", {}), dict[str, float]()
    for key, values in contender.choices.items():
        for candidate in [setting | {key: value} for value in dict.fromkeys((setting[key], *values))]:
            lost = seconds_in_fine.get(label(candidate), 0) > FAR_BEHIND * min(seconds_in_fine.values(), default=0)
            # A slow link can turn the order of the layouts round.
            if label(candidate) in tried or (lost and not (job.slow_link and key == "layout")):
                continue
            least = min(tried.values(), default=math.inf)
            step, facts = start(contender, plan.case, candidate)
            seconds = timed(step, job.batch(1))
            if seconds < FAR_BEHIND * least:
                seconds = min(seconds, timed(step, job.batch(2)))
            tried[label(candidate)] = seconds
            if seconds < least:
                setting, best = candidate, (step, facts | {"tried": tried})
            del step
            if dist.get_rank() == 0:
                print(f"Tried {name} with {label(candidate)}: {seconds:.2f} s", flush=True)
    return best


def weigh(step: Step, batch: workloads.Batch, held_bytes: int) -> dict[str, float]:
    """The peak memory and the loopback's traffic in a step, which also ends the warm-up."""
    dist.barrier()
    carried = slow_link.bytes_carried()
    with PeakMemory() as memory:
        step(batch)
    peak = slowest(held_bytes + memory.peak - memory.start)
    return {"peak_mib": peak / 2**20, "link_bytes": slow_link.bytes_carried() - carried}


def fastest_products(case: Case, batches: list[workloads.Batch]) -> tuple[Callable[[], None], dict[str, Any]]:
    """Those of the median batch, as a contender's figure is its median round."""
    layers = workloads.layers_of_a_rank(case.job, sorted(batches, key=workloads.count_tokens)[len(batches) // 2])
    ways = workloads.products_alone(layers, workloads.DTYPES[case.precision])
    way = min(ways, key=lambda way: min(timed(ways[way]) for _ in range(2)))
    return ways[way], {"way": way, "flop": sum(layer.flop for layer in layers)}


def race(plan: Plan) -> Race:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    workloads.use_one_matmul_library()
    job, rate = plan.case.job, plan.link_rate
    link = {"set": rate, "measured": slow_link.measure_rate(rate)} if rate else {}
    steps: dict[str, Callable[[workloads.Batch], Any]] = {}
    results: dict[str, dict[str, Any]] = {}
    for name, setting in plan.settings.items():
        contender = contenders_of(job)[name]
        needs_search = setting is None and contender.choices
        step, facts = search(name, contender, plan) if needs_search else start(contender, plan.case, setting or {})
        steps[name], results[name] = step, facts | weigh(step, job.batch(3), facts["held_bytes"])
    batches = [job.batch(FIRST_ROUND + number) for number in range(plan.rounds)]
    products, results[PRODUCTS] = fastest_products(plan.case, batches)
    gc.collect()
    for number, batch in enumerate(batches):
        turns = [*((name, partial(step, batch)) for name, step in steps.items()), (PRODUCTS, products)]
        first = number % len(turns)
        for name, run in turns[first:] + turns[:first]:
            results[name].setdefault("seconds", []).append(timed(run))
    return Race(job.target, {name: results[name] for name in steps}, results[PRODUCTS], link)
