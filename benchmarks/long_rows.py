"""What long and packed rows cost: under `cp`, as they grow, beside stock transformers, and at 65,536 tokens.

Run `python benchmarks/long_rows.py`. It exits with 1 if it misses a target.
"""

import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers
from layout_memory import PeakMemory
from workloads import ENVIRONMENT, use_one_matmul_library

import sennit
from sennit.core.launch import run_ranks
from sennit.core.memory import peak_memory

SMALL = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def stock_model(sizes: dict = SMALL) -> torch.nn.Module:
    torch.manual_seed(0)
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": sizes["hidden_size"] // 2}
    config = transformers.Qwen3MoeConfig(**sizes, **experts, num_hidden_layers=2, vocab_size=512, use_cache=False)
    return transformers.Qwen3MoeForCausalLM(config)


def row(length: int, document: int) -> dict[str, torch.Tensor]:
    ids, positions = torch.randint(512, (1, length), generator=torch.manual_seed(0)), torch.arange(length) % document
    return {"input_ids": ids, "position_ids": positions[None], "labels": ids.masked_fill(positions == 0, -100)}


def engine_of(model: torch.nn.Module, **options: object) -> sennit.Engine:
    return sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=3e-3), **options)


def kept_for_backward(cp: int) -> int:
    """The distinct storages that autograd saves in a step, without the weights."""
    engine, batch, storages = engine_of(stock_model(), cp=cp), row(4096, 4096), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage, weights = tensor.untyped_storage(), engine.model.parameters()
        if not any(type(each) is torch.nn.Parameter and each.data_ptr() == storage.data_ptr() for each in weights):
            storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.step(batch)
    return sum(storage.nbytes() for storage in storages.values())


def race(steps: list[Callable[[], object]], rounds: int = 3) -> list[float]:
    """Median seconds. The steps take turns, after one round that warms up."""
    seconds = [[] for _ in steps]
    for _, (step, its) in itertools.product(range(1 + rounds), zip(steps, seconds, strict=True)):
        start = time.perf_counter()
        step()
        its.append(time.perf_counter() - start)
    return [statistics.median(its[1:]) for its in seconds]


def growth() -> tuple[list[float], list[int]]:
    engine, batches, peaks = engine_of(stock_model()), [row(2048, 256), row(20480, 256)], []
    seconds = race([lambda batch=batch: engine.step(batch) for batch in batches])
    for batch in batches:
        with (memory := PeakMemory()):
            engine.step(batch)
        peaks.append(memory.peak - memory.start)
    return seconds, peaks


def beside_stock() -> list[float]:
    use_one_matmul_library()
    engine, stock, batch = engine_of(stock_model()), stock_model(), row(8192, 256)
    optimizer, losses = torch.optim.AdamW(stock.parameters(), lr=3e-3, fused=True), []

    def stock_step() -> None:
        losses.append(loss := stock(**batch).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = race([lambda: losses.append(engine.step(batch).loss), stock_step], rounds=2)
    assert stock.config._attn_implementation == "sdpa" and abs(losses[0] - losses[1]) < 1e-4
    return seconds


def one_document() -> tuple[list[float], float, int]:
    engine, batch, start = engine_of(stock_model(TINY), cp=2), row(65536, 65536), time.perf_counter()
    losses = [engine.step(batch).loss for _ in range(2)]
    return losses, (time.perf_counter() - start) / 2, peak_memory(engine.device)


def main() -> int:
    os.environ.update(ENVIRONMENT, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    kept = [max(run_ranks(kept_for_backward, cp, cp)) / 2**20 for cp in (1, 2, 4)]
    falls = [more / less for more, less in itertools.pairwise(kept)]
    print(f"Kept at cp 1, 2 and 4: {', '.join(f'{each:.1f}' for each in kept)} MiB: {falls[0]:.2f} and {falls[1]:.2f}")
    grown = [long / short for short, long in run_ranks(growth, 1)[0]]
    print(f"Ten times the row: {grown[0]:.1f} times the time, and {grown[1]:.1f} times the memory")
    ours, theirs = run_ranks(beside_stock, 1)[0]
    print(f"8,192 tokens in documents of 256: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f} times as fast")
    losses, seconds, peak = run_ranks(one_document, 2)[0]
    print(f"One document of 65,536 tokens: losses {losses}, {seconds:.0f} s a step, {peak >> 20} MiB resident a rank")
    return int(min(falls) < 1.8 or max(grown) > 12 or theirs < 3 * ours or not losses[1] < losses[0])


if __name__ == "__main__":
    sys.exit(main())
