"""The two models of the speed benchmarks, and the matrix products that a step of them cannot do without."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers

from sennit.kernels.products import multiply

# glibc then keeps freed memory. Otherwise page faults swamp the comparison, to the cost of whoever allocates most.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "OMP_NUM_THREADS": "1"}
LAYERS, HIDDEN, HEADS, KEY_VALUE_HEADS, VOCABULARY = 2, 512, 8, 2, 8192
ROWS, LENGTH, RANKS = 8, 256, 2
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PRODUCTS = "products alone, `torch.mm`", "products alone, Sennit's"


class Shape(NamedTuple):
    family: str
    experts: int
    width: int
    k: int

    def config(self) -> transformers.PreTrainedConfig:
        sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": VOCABULARY}
        sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_VALUE_HEADS, "head_dim": HIDDEN // HEADS}
        sizes |= {"num_experts_per_tok": self.k, "tie_word_embeddings": False}
        if self.family == "mixtral":
            return transformers.MixtralConfig(num_local_experts=self.experts, intermediate_size=self.width, **sizes)
        return transformers.Qwen3MoeConfig(num_experts=self.experts, moe_intermediate_size=self.width, **sizes)


SHAPES = {"fine": Shape("qwen3_moe", 64, 192, 8), "coarse": Shape("mixtral", 8, 1792, 2)}


def restart_with_a_steady_allocator() -> None:
    if any(os.environ.get(key) != value for key, value in ENVIRONMENT.items()):
        # The allocator reads its settings only when a process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)


def expert_layers(shape: Shape, tokens: int, experts: int) -> list[tuple[int, int, int]]:
    """Rows, inputs and outputs of the linear layers of `experts` experts, with `tokens` spread evenly over all."""
    rows = tokens * shape.k // shape.experts
    return [(rows, HIDDEN, 2 * shape.width), (rows, shape.width, HIDDEN)] * experts


def layers_of_a_rank(shape: Shape) -> list[tuple[int, int, int]]:
    tokens, key_value = ROWS * LENGTH // RANKS, HIDDEN * KEY_VALUE_HEADS // HEADS
    dense = [(tokens, HIDDEN, outputs) for outputs in (HIDDEN, key_value, key_value, HIDDEN, shape.experts)]
    return (dense + expert_layers(shape, ROWS * LENGTH, shape.experts // RANKS)) * LAYERS + [
        (tokens, HIDDEN, VOCABULARY)
    ]


def products_alone(layers: list[tuple[int, int, int]], dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """Each layer's three products, in both ways of `PRODUCTS`. Each layer has a weight of its own."""
    activations = {
        (rows, inputs, outputs): [torch.randn(rows, width).to(dtype) for width in (inputs, outputs, inputs, outputs)]
        for rows, inputs, outputs in set(layers)
    }
    weights = [torch.randn(2, outputs, inputs).to(dtype) for _, inputs, outputs in layers]

    def run(product: Callable[..., torch.Tensor]) -> None:
        for layer, (weight, to_weight) in zip(layers, weights, strict=True):
            hidden, to_output, to_hidden, output = activations[layer]
            product(hidden, weight.T, out=output)
            product(to_output, weight, out=to_hidden)
            product(to_output.T, hidden, out=to_weight)

    ways = torch.mm, lambda left, right, out: multiply(left, right)
    return {label: partial(run, way) for label, way in zip(PRODUCTS, ways, strict=True)}
