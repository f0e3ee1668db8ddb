"""A LoRA step on NF4 experts, beside dequantized ones and beside transformers with bitsandbytes and peft.

Run `python benchmarks/quantized.py`, with bitsandbytes installed. It exits with 1 if NF4 takes over 1.3 times as long.
On a processor that is slow at bf16, which would hide the cost of dequantizing, set PRECISION=fp32.
"""

import gc
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch
import transformers
from layout_memory import PeakMemory
from workloads import ENVIRONMENT, use_one_matmul_library

import sennit
from sennit.core.launch import run_ranks
from sennit.model.lora import add_lora

TARGET, ROUNDS, EXPERTS, CHOICES, TOKENS_AN_EXPERT = 1.3, 5, 32, 4, 128
SIZES = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": EXPERTS, "num_experts_per_tok": CHOICES}
IDS = torch.randint(1024, (TOKENS_AN_EXPERT * EXPERTS // CHOICES // 256, 256), generator=torch.manual_seed(0))
PRECISION = os.environ.get("PRECISION", "bf16")


def stock_model() -> torch.nn.Module:
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES))
    return model.bfloat16() if PRECISION == "bf16" else model


def ours(quantize: str | None) -> Callable[[], object]:
    model = add_lora(stock_model(), 8)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), precision=PRECISION, quantize=quantize)
    return lambda: engine.step({"input_ids": IDS, "labels": IDS})


def with_bitsandbytes() -> Callable[[], object]:
    """transformers' own 4-bit loading packs only linear layers, so the stacks are packed as parameters."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    model = stock_model()
    stacks = [module for module in model.modules() if hasattr(module, "has_gate")]
    model = add_lora(model, 8)
    for experts in stacks:
        for name in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(experts, name, quant_type="nf4", blocksize=64)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step() -> None:
        model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # peft 0.22 leaves its update on a parameter that has another parametrization, and warns that it did.
        for parametrizations in (each for experts in stacks for each in experts.parametrizations.values()):
            del parametrizations[1:]

    warnings.filterwarnings("ignore", "Could not find any LoRA parametrization")
    return step


def race() -> dict[str, tuple[float, int]]:
    use_one_matmul_library()
    makers = {"Sennit, dequantized": lambda: ours(None), "Sennit, NF4": lambda: ours("nf4")}
    makers["transformers, bitsandbytes and peft"] = with_bitsandbytes
    __import__("bitsandbytes")
    steps, peaks, seconds = {}, {}, {name: [] for name in makers}
    for name, make in makers.items():
        gc.collect()
        memory = PeakMemory()
        (step := steps.setdefault(name, make()))()
        gc.collect()
        with memory:
            step()
        peaks[name] = memory.peak - memory.start
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: (statistics.median(seconds[name]), peaks[name]) for name in steps}


def main() -> int:
    os.environ.update(ENVIRONMENT, OMP_NUM_THREADS="1")
    (results,) = run_ranks(race, 1, preload=["peft"])
    plain, packed, _ = (seconds for seconds, _ in results.values())
    print(f"| in {PRECISION} | seconds | times the first | peak MiB |\n|---|---|---|---|")
    for name, (seconds, peak) in results.items():
        print(f"| {name} | {seconds:.2f} | {seconds / plain:.2f} | {peak >> 20} |")
    return int(packed > TARGET * plain)


if __name__ == "__main__":
    sys.exit(main())
