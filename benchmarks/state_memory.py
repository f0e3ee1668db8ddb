"""A rank's bytes of weights, gradients and optimizer state, measured and set against docs/performance.md's formula.

Run `python benchmarks/state_memory.py`. It exits with 1 if any rank is more than 10% off.
"""

import gc
import itertools
import sys
from typing import NamedTuple
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import sennit
from sennit.core.launch import run_ranks

RANKS = 4
TOLERANCE = 0.1
MIB = 2**20
CONFIG = Qwen3MoeConfig(
    vocab_size=1024,
    hidden_size=128,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=4,
    head_dim=32,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=128,
)


class Case(NamedTuple):
    precision: str
    ep: int
    zero: int


def bytes_per_parameter(case: Case, replicas: int, is_last: bool) -> float:
    """For a parameter that `replicas` ranks have in common, under AdamW."""
    copy = 4 if case.precision == "fp32" else 2
    if replicas == 1:
        return 16 if case.precision == "fp32" else 16 + copy
    if is_last or case.zero == 3:
        return 16 / replicas if case.zero else 16
    return {0: 16, 1: 12 / replicas + 4, 2: 16 / replicas}[case.zero] + copy


def formula(case: Case, dense: int, experts: int, is_last: bool) -> float:
    for_experts = experts / case.ep * bytes_per_parameter(case, RANKS // case.ep, is_last)
    # On the CPU, ZeRO never all-gathers an untied embedding: each rank owns some of its rows.
    looked_up = CONFIG.vocab_size * CONFIG.hidden_size if case.zero else 0
    for_embedding = looked_up / RANKS * bytes_per_parameter(case, 1, is_last)
    return (dense - looked_up) * bytes_per_parameter(case, RANKS, is_last) + for_embedding + for_experts


def live_bytes() -> int:
    """The storages under every tensor that Python can see, and under its gradient. The engine is not asked."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    with torch.no_grad():
        local = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    storages = [tensor.untyped_storage() for tensor in local if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(case: Case) -> list[int]:
    """This rank's bytes as each of the second step's two backward passes returns."""
    # Hides all that exists so far, such as the earlier cases, from the walk.
    gc.collect()
    gc.freeze()
    model = sennit.open_model(CONFIG)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), micro_batch=1, **case._asdict())
    ids = torch.randint(CONFIG.vocab_size, (2 * RANKS, 16), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    engine.step(batch)
    backward, readings = torch.Tensor.backward, []

    def backward_and_read(loss: torch.Tensor) -> None:
        backward(loss)
        # A reduction that is still under way holds a buffer, which is not state.
        engine._step.parallel.storage._wait_for_reductions()
        readings.append(live_bytes())

    with mock.patch.object(torch.Tensor, "backward", backward_and_read):
        engine.step(batch)
    return readings


def measure_all(cases: list[Case]) -> list[list[int]]:
    return [measure(case) for case in cases]


def main() -> int:
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in Qwen3MoeForCausalLM(CONFIG).named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = sum(sizes.values()) - experts
    cases = [Case(*values) for values in itertools.product(("fp32", "bf16"), (1, 2, 4), range(4))]
    by_rank = run_ranks(measure_all, RANKS, cases, timeout=900, preload=[Qwen3MoeForCausalLM.__module__])

    print(f"{dense:,} dense and {experts:,} expert parameters, {RANKS} ranks. MiB on the rank furthest off.\n")
    print("| precision | `ep` | `zero` | between micro-batches | formula | after the last | formula |")
    print("|---" * 7 + "|")
    worst = 0.0
    for case, readings in zip(cases, zip(*by_rank, strict=True), strict=True):
        cells = [*map(str, case)]
        for is_last, moment in zip((False, True), zip(*readings, strict=True), strict=True):
            expected = formula(case, dense, experts, is_last)
            error, measured = max((abs(reading / expected - 1), reading) for reading in moment)
            worst = max(worst, error)
            cells += [f"{measured / MIB:.1f}", f"{expected / MIB:.1f}"]
        print(f"| {' | '.join(cells)} |")
    print(f"\nThe largest difference is {worst:.1%}. The limit is {TOLERANCE:.0%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
