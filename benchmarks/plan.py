"""The peak memory that `sennit plan` expects, beside the measured one, in layouts that really run.

Run `python benchmarks/plan.py`. It exits with 1 if one differs by more than 15%.
"""

import gc
import os
import sys
from typing import Any, NamedTuple

import torch
import transformers
from layout_memory import ENVIRONMENT, PeakMemory

import sennit
from sennit.core.launch import run_ranks
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.search import estimate
from sennit.plan.workload import Speeds, Workload

TARGET, LENGTH = 0.15, 128


class Case(NamedTuple):
    family: str
    ranks: int
    batch: int
    options: dict[str, Any]
    lora_rank: int | None = None


CASES = [
    Case("qwen3_moe", 1, 4, {}),
    Case("qwen3_moe", 2, 8, {"ep": 2}),
    Case("qwen3_moe", 2, 4, {"zero": 1, "micro_batch": 1}),
    Case("qwen3_moe", 4, 8, {"ep": 2, "zero": 2, "micro_batch": 1}),
    Case("qwen3_moe", 4, 8, {"zero": 3, "recompute": True}),
    Case("qwen3_moe", 2, 4, {"tp": 2, "ep": 2}),
    Case("qwen3_moe", 2, 8, {"pp": 2, "micro_batch": 2}),
    Case("qwen3_moe", 2, 8, {"ep": 2}, lora_rank=8),
    Case("mixtral", 3, 6, {"ep": 3, "precision": "bf16"}),
    Case("mixtral", 4, 8, {"pp": 2, "ep": 2, "micro_batch": 1, "schedule": "gpipe"}),
    Case("deepseek_v3", 4, 4, {"pp": 2, "tp": 2, "ep": 2, "micro_batch": 1}),
    Case("llama", 2, 8, {"zero": 3, "micro_batch": 2}),
    Case("llama", 4, 8, {"pp": 4, "micro_batch": 1, "recompute": True}),
]


def opened(case: Case, hidden: int = 256) -> torch.nn.Module:
    sizes = {"hidden_size": hidden, "vocab_size": 16 * hidden, "num_hidden_layers": 4, "tie_word_embeddings": False}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 2 * hidden}
    if case.family == "mixtral":
        sizes |= {"intermediate_size": hidden}
    elif case.family != "llama":
        sizes |= {"moe_intermediate_size": hidden // 2, "num_experts_per_tok": 4, "num_local_experts": 16}
    if case.family == "deepseek_v3":
        sizes |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 64, "kv_lora_rank": 64}
    model = sennit.open_model(transformers.AutoConfig.for_model(case.family, **sizes))
    return add_lora(model, case.lora_rank) if case.lora_rank else model


def after_one_step(case: Case, hidden: int, length: int) -> tuple[sennit.Engine, dict[str, torch.Tensor]]:
    model = opened(case, hidden)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), **case.options)
    ids = torch.randint(16 * hidden, (case.batch, length), generator=torch.Generator().manual_seed(0))
    engine.step(batch := {"input_ids": ids, "labels": ids})
    return engine, batch


def measure(case: Case) -> int:
    # A tiny model first, so that the code which a step loads is not counted.
    tiny, batch = after_one_step(case, 16, 4)
    with PeakMemory():
        tiny.step(batch)
    gc.collect()
    memory = PeakMemory()
    engine, batch = after_one_step(case, 256, LENGTH)
    gc.collect()
    with memory:
        engine.step(batch)
    return memory.peak - memory.start


def main() -> int:
    os.environ.update(ENVIRONMENT)
    print("| family | ranks | rows | options | planned MiB | measured MiB | difference |\n" + "|---" * 7 + "|")
    errors = []
    for case in CASES:
        options = Options(**case.options)
        task = Workload(case.ranks, case.ranks, 2**40, case.batch, LENGTH, "cpu", Speeds.usual("cpu", "fp32"))
        planned = sum(estimate(Anatomy(opened(case), task, options, torch.float32), task, options).memory)
        measured = max(run_ranks(measure, case.ranks, case, preload=["sennit.engine", "peft"]))
        errors.append(planned / measured - 1)
        settings = case.options | ({"lora_rank": case.lora_rank} if case.lora_rank else {})
        words = ", ".join(f"{key}={value}" for key, value in settings.items())
        sizes = f"{planned / 2**20:.1f} | {measured / 2**20:.1f} | {errors[-1]:+.0%}"
        print(f"| {case.family} | {case.ranks} | {case.batch} | {words} | {sizes} |", flush=True)
    return int(max(map(abs, errors)) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
