"""How a step's time and memory grow with ten times the tokens, and with ten times the experts.

Run `python benchmarks/growth.py`. It exits with 1 if either grows faster than the work.
"""

import gc
import statistics
import sys
import time

import torch
import workloads
from layout_memory import PeakMemory

import sennit
from sennit.core.launch import run_ranks

ROUNDS, FACTOR, LENGTH = 5, 10, 128
# The rows of the batch, and the experts of a layer. The last case has ten times the first's tokens for each expert too.
CASES = [(4, 16), (40, 16), (4, 160), (40, 160)]


def prepare(rows: int, experts: int) -> tuple[sennit.Engine, dict[str, torch.Tensor], float]:
    gc.collect()
    memory = PeakMemory()
    config = workloads.Shape("qwen3_moe", experts, 96, 4).config()
    config.vocab_size = 512  # So that the experts are most of the work.
    model = sennit.open_model(config)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=1e-5), ep=2, clip=1.0)
    ids = torch.randint(config.vocab_size, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    engine.step(batch)
    with memory:
        engine.step(batch)
    return engine, batch, (memory.peak - memory.start) / 2**20


def measure() -> list[tuple[float, float]]:
    prepared = [prepare(*case) for case in CASES]
    seconds: list[list[float]] = [[] for _ in CASES]
    for _ in range(ROUNDS):
        for own, (engine, batch, _) in zip(seconds, prepared, strict=True):
            start = time.perf_counter()
            engine.step(batch)
            own.append(time.perf_counter() - start)
    return [(statistics.median(own), peak) for own, (*_, peak) in zip(seconds, prepared, strict=True)]


def main() -> int:
    workloads.restart_with_a_steady_allocator()
    results = run_ranks(measure, 2)[0]
    print("| tokens | experts | seconds | times the first | peak MiB | times the first |\n" + "|---" * 6 + "|")
    ratios = [(seconds / results[0][0], peak / results[0][1]) for seconds, peak in results]
    for (rows, experts), (seconds, peak), (slower, larger) in zip(CASES, results, ratios, strict=True):
        print(f"| {rows * LENGTH:,} | {experts} | {seconds:.2f} | {slower:.1f} | {peak:.0f} | {larger:.1f} |")
    return int(max(map(max, ratios)) > FACTOR)


if __name__ == "__main__":
    sys.exit(main())
