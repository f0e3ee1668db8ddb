"""One stock MoE block against the same block after `shard_experts`: activations kept, and forward and backward time.

Run `python benchmarks/layer.py [SHAPE ...]`. It exits with 1 if a shape misses its target.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from typing import NamedTuple

import torch
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from sennit.moe import shard_experts

# glibc then keeps freed memory. Otherwise page faults swamp the comparison, to the cost of whoever allocates most.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "OMP_NUM_THREADS": "1"}
WARM_UP_ROUNDS = 2
MIB = 2**20


class Shape(NamedTuple):
    hidden: int
    experts: int
    width: int
    k: int
    tokens: int
    activation_limit: float
    """The most that Sennit may keep, as a share of what the stock block keeps."""


SHAPES = {"fine-grained": Shape(hidden=512, experts=64, width=128, k=8, tokens=2048, activation_limit=0.25)}


def stock_block(shape: Shape) -> nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=shape.hidden,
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


def compare(name: str, shape: Shape, rounds: int) -> bool:
    """Prints the figures. Returns whether the results are equal and the targets are met."""
    torch.manual_seed(0)
    stock = stock_block(shape)
    blocks = {"transformers, `grouped_mm`": stock, "Sennit": shard_experts(copy.deepcopy(stock))}
    hidden = torch.randn(1, shape.tokens, shape.hidden, requires_grad=True)
    to_output = torch.randn_like(hidden)
    results = (forward_backward(block, hidden, to_output) for block in blocks.values())
    error = max(float((ours - theirs).norm() / theirs.norm()) for theirs, ours in zip(*results, strict=True))
    kept = {label: kept_bytes(block, hidden) for label, block in blocks.items()}

    times: dict[str, list[float]] = {label: [] for label in blocks}
    for number in range(-WARM_UP_ROUNDS, rounds):
        for label in sorted(blocks, reverse=number % 2 == 0):
            start = time.perf_counter()
            forward_backward(blocks[label], hidden, to_output)
            if number >= 0:
                times[label].append(1000 * (time.perf_counter() - start))

    print(f"{name}: {shape}, fp32, one thread, {rounds} rounds\n")
    print("| block | kept for backward | forward and backward, median (range) |\n|---|---|---|")
    for label, own in times.items():
        timing = f"{statistics.median(own):.0f} ms ({min(own):.0f} to {max(own):.0f})"
        print(f"| {label} | {kept[label] / MIB:.1f} MiB | {timing} |")
    (stock_kept, our_kept), (stock_time, our_time) = kept.values(), map(statistics.median, times.values())
    print(f"\nSennit keeps {our_kept / stock_kept:.1%}, and is {stock_time / our_time:.2f} times as fast.")
    print(f"The output and the gradients differ by at most {error:.1e} of their norm.\n")
    return error <= 2e-4 and our_kept <= shape.activation_limit * stock_kept and our_time < stock_time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(SHAPES)}; by default all")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or set(arguments.shapes) - set(SHAPES):
        parser.error(f"Give 1 round or more, and shapes from: {', '.join(SHAPES)}.")
    if any(os.environ.get(key) != value for key, value in ENVIRONMENT.items()):
        # The allocator reads its settings only when a process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    met = [compare(name, SHAPES[name], arguments.rounds) for name in arguments.shapes or SHAPES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
