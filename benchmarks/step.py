"""A whole training step, beside PyTorch DDP, transformers' expert parallelism and DeepSpeed's AutoEP.

Run `make bench`. It exits with 1 if Sennit misses a target in fp32.
"""

import argparse
import gc
import json
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
import workloads
from contenders import SETTINGS, Step
from layout_memory import PeakMemory

from sennit.core.launch import run_ranks

TARGETS = {"fine": 1.3, "coarse": 1.15}


def batch(number: int) -> torch.Tensor:
    shape = workloads.ROWS, workloads.LENGTH
    return torch.randint(workloads.VOCABULARY, shape, generator=torch.Generator().manual_seed(number))


def slowest(value: float) -> float:
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def timed(step: Callable[[torch.Tensor], Any], ids: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    step(ids)
    return slowest(time.perf_counter() - start)


def try_setting(make: Callable[[], Step]) -> tuple[dict[str, float], Step]:
    """The loss of a first step and the peak memory of a second. They also warm the contender up."""
    gc.collect()
    memory = PeakMemory()
    step = make()
    loss = torch.tensor([step(batch(0)) / workloads.RANKS])
    dist.all_reduce(loss)
    with memory:
        step(batch(1))
    facts = {"first_loss": loss.item(), "peak_mib": slowest(memory.peak - memory.start) / 2**20}
    return facts, step


def race(folder: Path, name: str, precision: str, rounds: int, chosen: dict[str, str]) -> dict[str, dict[str, Any]]:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results: dict[str, dict[str, Any]] = {}
    steps: dict[str, Callable[[torch.Tensor], Any]] = {}
    for contender, settings in SETTINGS.items():
        best = float("inf")
        for setting in [chosen[contender]] if chosen else settings:
            facts, step = try_setting(lambda make=settings[setting]: make(folder, precision))
            seconds = 0 if chosen else min(timed(step, batch(number)) for number in (2, 3))
            if seconds < best:
                best, steps[contender], results[contender] = seconds, step, {"setting": setting, **facts}
            del step
    products = workloads.products_alone(workloads.layers_of_a_rank(workloads.SHAPES[name]), workloads.DTYPES[precision])
    for label, run in products.items():
        steps[label], results[label] = lambda _, run=run: run(), {}
    names = list(steps)
    for number in range(rounds):
        for contender in names[number % len(names) :] + names[: number % len(names)]:
            results[contender].setdefault("seconds", []).append(timed(steps[contender], batch(5 + number)))
    return results


def show(title: str, results: dict[str, dict[str, Any]]) -> float:
    """Returns how many times as fast as the fastest peer Sennit is."""
    medians = {contender: statistics.median(result["seconds"]) for contender, result in results.items()}
    limit = min(medians[label] for label in workloads.PRODUCTS)
    print(f"\n{title}\n\n| | settings | seconds (range) | against Sennit | products' share | peak MiB | first loss |")
    print("|---" * 7 + "|")
    for contender, result in results.items():
        seconds = f"{medians[contender]:.2f} ({min(result['seconds']):.2f} to {max(result['seconds']):.2f})"
        ratios = f"{medians[contender] / medians['Sennit']:.2f} | {limit / medians[contender]:.0%}"
        facts = f"{result['peak_mib']:.0f} | {result['first_loss']:.4f}" if contender in SETTINGS else "|"
        print(f"| {contender} | {result.get('setting', '')} | {seconds} | {ratios} | {facts} |", flush=True)
    return min(medians[peer] for peer in SETTINGS if peer != "Sennit") / medians["Sennit"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, default=list(workloads.SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=workloads.DTYPES, default=list(workloads.DTYPES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="where to write all timings")
    parser.add_argument("--settings-from", type=Path, help="an earlier --json, whose fastest settings are kept")
    arguments = parser.parse_args()
    workloads.restart_with_a_steady_allocator()
    transformers.logging.disable_progress_bar()
    earlier = json.loads(arguments.settings_from.read_text()) if arguments.settings_from else {}
    all_results, is_met = {}, True
    for name in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(workloads.SHAPES[name].config()).save_pretrained(folder)
            for precision in arguments.precisions:
                title = f"{name}, {precision}"
                chosen = {contender: result.get("setting") for contender, result in earlier.get(title, {}).items()}
                job = Path(folder), name, precision, arguments.rounds, chosen
                all_results[title] = run_ranks(race, workloads.RANKS, *job)[0]
                lead = show(title, all_results[title])
                print(f"\nSennit is {lead:.2f} times as fast as the fastest peer.", flush=True)
                is_met &= precision != "fp32" or lead >= TARGETS[name]
    if arguments.json:
        arguments.json.write_text(json.dumps(all_results, indent=1))
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
