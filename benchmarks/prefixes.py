"""A step with shared prefixes, beside the same batch without. `make bench-prefixes` runs it on two CPU ranks.

It exits with 1 if a job misses its target. `make gpu-count` counts the same jobs for a GPU.
"""

import os
import statistics
import sys
import time

import torch
from dpo import WORDS, stock_model
from workloads import ENVIRONMENT, use_one_matmul_library

import sennit
from prefix_jobs import JOBS
from sennit.core.launch import run_ranks

RANKS, ROUNDS, WARM_UP = 2, 4, 1


def race(name: str) -> tuple[float, float, float]:
    """How many times fewer tokens and less time it takes, and the seconds without sharing. The two take turns."""
    torch.set_num_threads(1)
    use_one_matmul_library()
    job = JOBS[name]
    batch = job.batch(RANKS, WORDS)
    engines, seconds, reports = {}, {True: [], False: []}, {}
    for shares in seconds:
        model = stock_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
        engines[shares] = sennit.parallelize(
            model, optimizer, ep=RANKS, clip=1.0, share_prefixes=shares, **job.keywords
        )
    for _ in range(WARM_UP + ROUNDS):
        for shares, engine in engines.items():
            start = time.perf_counter()
            reports[shares] = engine.step(batch)
            seconds[shares].append(time.perf_counter() - start)
    assert abs(reports[True].loss - reports[False].loss) <= 1e-3 * abs(reports[False].loss)
    shared, apart = (statistics.median(each[WARM_UP:]) for each in seconds.values())
    tokens = batch["input_ids"].numel()
    return tokens / (tokens - reports[True].shared_tokens), apart / shared, apart


def main() -> int:
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="")
    print("| job | fewer tokens | seconds without sharing | times as fast | target |\n|---|---|---|---|---|")
    has_missed = False
    for name in sys.argv[1:] or JOBS:
        fewer, faster, seconds = run_ranks(race, RANKS, name, timeout=1800)[0]
        print(f"| {name} | {fewer:.2f} | {seconds:.2f} | {faster:.2f} | {JOBS[name].target} |", flush=True)
        has_missed |= faster < JOBS[name].target
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
