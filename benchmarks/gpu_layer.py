"""One MoE block of a real model's size on a GPU, in bf16: transformers' paths, and Sennit's."""

import copy
import statistics
from functools import partial

import torch
from layer import forward_backward, stock_block
from triton.testing import do_bench
from workloads import Shape

from sennit.kernels.experts.activation import Gate
from sennit.kernels.experts.operation import Experts
from sennit.kernels.table import Gpu, Kernel
from sennit.moe import shard_experts

TOKENS, ROUNDS, TARGET = 16384, 3, 1.3
SHAPES = {
    "Qwen3-30B-A3B": (2048, Shape("qwen3_moe", 128, 768, 8)),
    "Mixtral-8x7B": (4096, Shape("mixtral", 8, 14336, 2)),
}


def compare(name: str, width: int, shape: Shape) -> None:
    with torch.device("cuda"):
        stock = stock_block(shape, width).bfloat16()
        hidden, to_output = torch.randn(2, 1, TOKENS, width, dtype=torch.bfloat16).unbind()
    blocks = {"transformers, `grouped_mm`": stock}
    blocks["transformers, `sonicmoe`"] = sonic = copy.deepcopy(stock)
    sonic.experts.config._experts_implementation = "sonicmoe"
    try:
        forward_backward(sonic, hidden.requires_grad_(), to_output)
    except Exception as error:  # It needs a kernel from the Hub, and a Hopper card or later.
        print(f"| {name} | transformers, `sonicmoe` | not run: {type(error).__name__} | | | |")
        del blocks["transformers, `sonicmoe`"], sonic
    operation = Experts(torch.bfloat16, shape.experts, width, 2 * shape.width, shape.width, shape.k, Gate())
    for candidate in operation.faster(Gpu.of(hidden.device)):
        block = blocks[f"Sennit, {candidate.name}"] = shard_experts(copy.deepcopy(stock))
        block.experts.forward.stacked._kernel = kernel = Kernel(operation)
        kernel.take(candidate)
    runs = {
        label: partial(forward_backward, block, hidden.requires_grad_(), to_output) for label, block in blocks.items()
    }
    expected = next(iter(runs.values()))()
    rounds = [[do_bench(run, rep=300, return_mode="median") for run in runs.values()] for _ in range(ROUNDS)]
    times = [statistics.median(own) for own in zip(*rounds, strict=True)]
    for (label, run), time in zip(runs.items(), times, strict=True):
        error = max(float((a - b).float().norm() / b.float().norm()) for a, b in zip(run(), expected, strict=True))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        peak = (torch.cuda.max_memory_allocated() - before) / 2**20
        print(f"| {name} | {label} | {time:.1f} | {times[0] / time:.2f} | {peak:.0f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {TOKENS} tokens. The target is {TARGET}.\n")
    print("| layer of | block | ms | times as fast | peak MiB | largest difference |\n" + "|---" * 6 + "|")
    for name, (width, shape) in SHAPES.items():
        compare(name, width, shape)
