"""Counts what a training step asks of a GPU, with no GPU, and turns that into an H100's milliseconds at best.

    make gpu-count                            # every case
    make gpu-count ARGS="full lora --top 20"  # some, with their dearest kernels and their most frequent calls

It is a count and no timing. docs/performance.md says what it cannot see. The model has Qwen3-30B-A3B's widths. Steps
of one layer and of two are counted, which gives the 48 layers exactly.
"""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import torch
import transformers
from ledger import BANDWIDTH, FLOPS, LINK
from step import LAYERS, LENGTH, ROWS_FOR_A_RANK, Case, config, count

from prefix_jobs import JOBS
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.search import Estimate, estimate
from sennit.plan.workload import Speeds, Workload

FULL = Case({"ep": 8}, ranks=8, target=1050)
RECIPE = FULL.but(1250, zero=3, recompute=True, micro_batch=2)
LORA = Case(lora_rank=8, target=850)
QUANTIZED = replace(LORA, target=1100)
CASES = {
    "full": FULL,
    "full-torch": FULL.but(1450, kernels="torch"),
    "recipe": RECIPE,
    "recipe-keeps-attention": RECIPE.but(1250, recompute_keeps="attention"),
    "recipe-keeps-dense": RECIPE.but(1250, recompute_keeps="dense", micro_batch=1),
    "lora": LORA,
    "lora-rank-4": replace(LORA, lora_rank=4, target=900),
    "lora-rank-4-torch": replace(LORA, lora_rank=4).but(kernels="torch"),
    "lora-a100": replace(LORA, capability=(8, 0)),
    "nf4": QUANTIZED.but(1100, quantize="nf4"),
    "int8": QUANTIZED.but(1100, quantize="int8"),
    **{name: replace(QUANTIZED, ships_in=name) for name in ("mxfp4", "int4", "fp8")},
    "lean-adamw": replace(FULL.but(), optimizer="lean-adamw"),
    "muon": replace(FULL.but(), optimizer="muon"),
    "global-balance": FULL.but(balance="global"),
    "dpo": replace(LORA.but(micro_batch=2, rows_together=2), dpo=True),
}
for job in JOBS:
    CASES[job] = replace(RECIPE.but(micro_batch=None, rows_together=2), job=job, dpo=job == "pairs")
    CASES[f"{job}-apart"] = CASES[job].but(share_prefixes=False)


def whole_model(one: dict, two: dict) -> dict[str, Counter]:
    def scaled(first, second):
        return Counter(
            {key: first.get(key, 0) + (LAYERS - 1) * (second.get(key, 0) - first.get(key, 0)) for key in second}
        )

    return {part: scaled(one[part], two[part]) for part in one}


def planned(case: Case, speeds: Speeds) -> Estimate:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config(LAYERS))
    model = add_lora(model, case.lora_rank) if case.lora_rank else model
    task = Workload(case.ranks, 8, 80 * 2**30, ROWS_FOR_A_RANK * case.ranks, LENGTH, "cuda", speeds)
    task = replace(task, reference_passes=int(case.dpo), recomputes_logits=case.dpo)
    options = Options(**case.keywords())
    return estimate(Anatomy(model, task, options, torch.bfloat16), task, options, case.optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--top", type=int, default=0)
    given = parser.parse_args()
    usual = Speeds.usual("cuda", "bf16")
    counted = replace(usual, tflops=FLOPS / 1e12, memory=BANDWIDTH / 1e9, link=LINK / 1e9)
    context = get_context("forkserver")
    context.set_forkserver_preload(["step", "peft", "transformers.models.qwen3_moe.modeling_qwen3_moe"])
    print("| case | ms | target | update | launches | operator calls | host syncs | GiB |", end=" ")
    print("planned GiB | planned ms at these rates | planned ms |")
    print("|---" + "|--:" * 10 + "|")
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        runs = {name: [pool.submit(count, CASES[name], layers) for layers in (1, 2)] for name in given.cases}
        for name, futures in runs.items():
            case, found = CASES[name], whole_model(*(future.result() for future in futures))
            seconds, totals = found["seconds"], found["totals"]
            in_update = ("optim/", "lean_adamw/", "engine/update", "core/region")
            update = sum(each for key, each in seconds.items() if any(map(key.__contains__, in_update)))
            figures = [seconds.total() * 1e3, case.target, update * 1e3, totals["launches"], found["calls"].total()]
            figures += [totals["waits"], totals["peak"] / 2**30]
            is_planned = case.keywords()["kernels"] == "triton" and not (case.ships_in or case.job)
            if is_planned:
                at_count, by_default = planned(case, counted), planned(case, usual)
                figures += [sum(at_count.memory) / 2**30, at_count.seconds * 1e3, by_default.seconds * 1e3]
            print(
                f"| {name} |", " | ".join("" if each is None else f"{each:,.0f}" for each in figures), "|", flush=True
            )
            for key, each in seconds.most_common(given.top):
                print(f"{each * 1e3:10.1f} ms  {key}")
            for key, each in found["calls"].most_common(given.top):
                print(f"{each:10,} calls  {key}")


if __name__ == "__main__":
    main()
