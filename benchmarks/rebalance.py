"""What moving experts gains: on a real model's routing, and in the step time of a skewed run on two ranks.

Run `python benchmarks/rebalance.py [routing] [steps] [search]`. It exits with 1 if a target is missed.
"""

import argparse
import random
import sys
import time
from statistics import fmean, median

import torch
import torch.distributed as dist
import transformers
import workloads

import sennit
from sennit.core.launch import run_ranks
from sennit.model.structure import find_experts
from sennit.parallel.expert.placement import Placement
from sennit.train.demo import reference_text

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANKS, TARGET = 8, 1.15
EARLIER, LATER, ROWS, LENGTH = 4, 4, 8, 128
EVERY, ROUNDS = 4, 12


def excess(loads: tuple[int, ...]) -> float:
    return max(loads) / fmean(loads)


def granite_counts() -> torch.Tensor:
    """[batches, layers, experts], for rows that are drawn without repeats from Python's reference manual."""
    model = transformers.AutoModel.from_pretrained(GRANITE, dtype=torch.float32)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(GRANITE)(reference_text()).input_ids)
    rows = ids.unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    counts, experts = [], model.config.num_local_experts
    for module in find_experts(model).values():
        module.register_forward_pre_hook(lambda _, args: counts.append(args[1].flatten().bincount(minlength=experts)))
    with torch.no_grad():
        for batch in order.split(ROWS)[: EARLIER + LATER]:
            model(rows[batch], use_cache=False)
    return torch.stack(counts).view(EARLIER + LATER, -1, experts)


def routing() -> bool:
    counts = granite_counts()
    even = [Placement.even(counts.shape[2], RANKS)] * counts.shape[1]
    evened = [even[0].evened(load) for load in counts[:EARLIER].sum(dim=0).tolist()]
    print("| placement | busiest rank, times the mean | in the worst layer | experts moved |\n|---|---|---|---|")
    for name, placements in (("in order", even), ("rebalanced", evened)):
        layers = zip(placements, counts[EARLIER:].transpose(0, 1).tolist(), strict=True)
        by_layer = [fmean(excess(placement.by_rank(load)) for load in loads) for placement, loads in layers]
        moved = fmean(old != new for each in placements for old, new in zip(even[0].homes, each.homes, strict=True))
        print(f"| {name} | {fmean(by_layer):.2f} | {max(by_layer):.2f} | {moved:.0%} |")
    return fmean(by_layer) <= TARGET


def skewed_engine(every: int | None) -> sennit.Engine:
    """The router's rows for the first rank's experts are doubled, so those win most choices."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(workloads.SHAPES["fine"].config())
    for layer in model.model.layers:
        layer.mlp.gate.weight.detach().chunk(2)[0].mul_(2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return sennit.parallelize(model, optimizer, ep=2, clip=1.0, rebalance_every=every)


def race() -> dict[int | None, list[tuple[float, float, float]]]:
    """Each step's seconds, busiest rank and loss, by `rebalance_every`."""
    engines = {every: skewed_engine(every) for every in (None, EVERY)}
    results: dict[int | None, list[tuple[float, float, float]]] = {every: [] for every in engines}
    for number in range(EVERY + ROUNDS):
        shape, generator = (workloads.ROWS, workloads.LENGTH), torch.Generator().manual_seed(number)
        ids = torch.randint(workloads.VOCABULARY, shape, generator=generator)
        for every in list(engines)[:: (-1) ** number]:
            dist.barrier()
            start = time.perf_counter()
            report = engines[every].step({"input_ids": ids, "labels": ids})
            dist.barrier()
            results[every].append(
                (time.perf_counter() - start, fmean(map(excess, report.tokens_per_rank)), report.loss)
            )
    return results


def steps() -> bool:
    print("| `rebalance_every` | busiest rank | seconds (range) | step of the first move | last loss |")
    print("|---" * 5 + "|")
    medians = {}
    for every, results in run_ranks(race, 2)[0].items():
        seconds, busiest, losses = zip(*results[EVERY:], strict=True)
        medians[every], first_move = median(seconds), results[EVERY - 1][0]
        timing = f"{medians[every]:.2f} ({min(seconds):.2f} to {max(seconds):.2f}) | {first_move:.2f}"
        print(f"| {every} | {fmean(busiest):.2f} | {timing} | {losses[-1]:.5f} |")
    print(f"\nWith rebalancing a step is {medians[None] / medians[EVERY]:.2f} times as fast.")
    return medians[EVERY] < medians[None]


def search() -> bool:
    generator = random.Random(0)
    for experts in (256, 1024):
        load, even = [round(1000 * generator.expovariate(1)) for _ in range(experts)], Placement.even(experts, 64)
        start = time.perf_counter()
        evened = even.evened(load)
        took, change = time.perf_counter() - start, [excess(each.by_rank(load)) for each in (even, evened)]
        print(f"{experts} experts on 64 ranks: {1000 * took:.1f} ms, from {change[0]:.2f} to {change[1]:.2f}.", end=" ")
        print(f"The busiest expert alone has {64 * max(load) / sum(load):.2f} times a rank's mean.")
    return True


def main() -> int:
    parts = {part.__name__: part for part in (routing, steps, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="part")
    chosen = parser.parse_args().parts or parts
    workloads.restart_with_a_steady_allocator()
    transformers.logging.disable_progress_bar()
    are_met = [parts[name]() for name in chosen]
    return int(not all(are_met))


if __name__ == "__main__":
    sys.exit(main())
