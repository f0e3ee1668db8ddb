"""One stock MoE block against the same block after `shard_experts`, and against its matmuls alone.

Run `python benchmarks/layer.py`. It exits with 1 if a shape misses a target.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import workloads
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock
from workloads import HIDDEN, SHAPES, Shape

from sennit.moe import shard_experts

TOKENS, WARM_UP_ROUNDS = 2048, 2
STOCK, OURS = "transformers, `grouped_mm`", "Sennit"
TIME_LIMITS = {"fine": 1.35, "coarse": 1.12}
"""The most that Sennit may take, as a multiple of the products with `torch.mm`."""
KEPT_LIMITS = {"fine": 0.25, "coarse": 1.0}
"""The most that Sennit may keep for backward, as a share of what the stock block keeps."""


def stock_block(shape: Shape, hidden: int = HIDDEN) -> nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        num_experts=shape.experts,
        moe_intermediate_size=shape.width,
        num_experts_per_tok=shape.k,
        experts_implementation="grouped_mm",
    )
    block = Qwen3MoeSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=config.initializer_range)
    return block


def kept_bytes(block: nn.Module, hidden: torch.Tensor) -> int:
    """The storages that autograd saves for backward, each counted once, without the parameters."""
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(hidden)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in parameters)


def forward_backward(block: nn.Module, hidden: torch.Tensor, to_output: torch.Tensor) -> list[torch.Tensor]:
    output = block(hidden)
    return [output.detach(), *torch.autograd.grad(output, [hidden, *block.parameters()], to_output)]


def time_in_turn(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Milliseconds. The order is reversed from round to round."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    for number in range(-WARM_UP_ROUNDS, rounds):
        for label in sorted(runs, reverse=number % 2 == 0):
            start = time.perf_counter()
            runs[label]()
            if number >= 0:
                times[label].append(1000 * (time.perf_counter() - start))
    return times


def compare(name: str, rounds: int) -> bool:
    """Prints the figures. Returns whether the results are equal and the targets are met."""
    torch.manual_seed(0)
    shape = SHAPES[name]
    blocks = {STOCK: (stock := stock_block(shape)), OURS: shard_experts(copy.deepcopy(stock))}
    hidden, to_output = torch.randn(1, TOKENS, HIDDEN, requires_grad=True), torch.randn(1, TOKENS, HIDDEN)
    runs = {label: partial(forward_backward, block, hidden, to_output) for label, block in blocks.items()}
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(runs[OURS](), runs[STOCK](), strict=True))
    kept = {label: kept_bytes(block, hidden) for label, block in blocks.items()}
    layers = [(TOKENS, HIDDEN, shape.experts), *workloads.expert_layers(shape, TOKENS, shape.experts)]
    times = time_in_turn(runs | workloads.products_alone(layers, torch.float32), rounds)
    medians = {label: statistics.median(own) for label, own in times.items()}
    for label, own in times.items():
        timing = f"{medians[label]:.0f} ({min(own):.0f} to {max(own):.0f})"
        ratios = " | ".join(f"{medians[label] / medians[products]:.2f}" for products in workloads.PRODUCTS)
        print(f"| {name} | {label} | {timing} | {ratios} | {f'{kept[label] / 2**20:.1f}' if label in kept else ''} |")
    is_fast = medians[OURS] <= TIME_LIMITS[name] * medians[workloads.PRODUCTS[0]]
    return error <= 2e-4 and is_fast and kept[OURS] <= KEPT_LIMITS[name] * kept[STOCK]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    workloads.restart_with_a_steady_allocator()
    print("| shape | | ms (range) | times `torch.mm`'s | times Sennit's | MiB kept |\n" + "|---" * 6 + "|")
    met = [compare(name, rounds) for name in SHAPES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
