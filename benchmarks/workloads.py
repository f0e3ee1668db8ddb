"""The models and jobs of the speed benchmarks, and the matrix products that a step cannot do without."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import transformers

from sennit.kernels.cpu import matmul

# glibc then keeps freed memory. Otherwise page faults swamp the comparison, to the cost of whoever allocates most.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "OMP_NUM_THREADS": "1"}
LAYERS, HIDDEN, HEADS, KEY_VALUE_HEADS, VOCABULARY = 2, 512, 8, 2, 8192
ROWS, LENGTH, RANKS = 8, 256, 2
LORA_RANK, NO_LABEL = 8, -100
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
if os.environ.get("BENCH_TINY"):  # To try out the scripts. The times mean nothing.
    HIDDEN, VOCABULARY, LENGTH = 64, 256, 32
    SHAPES = {"fine": Shape("qwen3_moe", 8, 16, 4), "coarse": Shape("mixtral", 4, 64, 2)}

Batch = dict[str, torch.Tensor]


class Job(NamedTuple):
    title: str
    shape: str = "fine"
    recompute: bool = False
    padded: bool = False
    lora: bool = False
    slow_link: bool = False
    target: float = 1.0
    """The fastest peer's time over Sennit's."""

    def batch(self, number: int) -> Batch:
        generator = torch.Generator().manual_seed(number)
        ids = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
        if not self.padded:
            return {"input_ids": ids, "labels": ids}
        lengths, columns = torch.randint(LENGTH // 4, LENGTH + 1, (ROWS, 1), generator=generator), torch.arange(LENGTH)
        is_real = columns < lengths
        labels = ids.where(is_real & (columns >= lengths // 2), NO_LABEL)
        return without_empty_columns({"input_ids": ids * is_real, "attention_mask": is_real.long(), "labels": labels})


JOBS = {
    "fine": Job("64 experts, top-8"),
    "coarse": Job("8 experts, top-2", shape="coarse"),
    "recompute": Job("with checkpointing", recompute=True),
    "padded": Job("padded chats", padded=True, target=1.5),
    "lora": Job("LoRA", lora=True),
    "slow-link": Job("over a slow link", slow_link=True, target=2.2),
}


def without_empty_columns(batch: Batch) -> Batch:
    """Padded only as far as the longest row, as a collator does it."""
    if "attention_mask" not in batch:
        return batch
    longest = int(batch["attention_mask"].sum(dim=1).max())
    return {key: rows[:, :longest].contiguous() for key, rows in batch.items()}


def count_tokens(batch: Batch) -> int:
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def count_labels(batch: Batch) -> int:
    """Nothing predicts a row's first token."""
    return int((batch["labels"][:, 1:] != NO_LABEL).sum())


def bytes_to_remote_experts(shape: Shape, dtype: torch.dtype) -> float:
    """In a step of all ranks, with a copy of a token for each remote expert: out and back, forward and backward."""
    return ROWS * LENGTH * shape.k * (1 - 1 / RANKS) * HIDDEN * dtype.itemsize * 4 * LAYERS


def use_one_matmul_library() -> None:
    """On AMD's processors Sennit would multiply fp32 in oneDNN, at twice the speed of the peers' `torch.mm`."""
    matmul.HAS_ONEDNN = False


def restart_with_a_steady_allocator() -> None:
    if any(os.environ.get(key) != value for key, value in ENVIRONMENT.items()):
        # The allocator reads its settings only when a process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)


class Linear(NamedTuple):
    """A linear layer, and which of its products a step needs."""

    rows: int
    inputs: int
    outputs: int
    forwards: int = 1
    grad_input: bool = True
    grad_weight: bool = True

    @property
    def flop(self) -> int:
        return 2 * self.rows * self.inputs * self.outputs * (self.forwards + self.grad_input + self.grad_weight)


def expert_layers(shape: Shape, tokens: int, experts: int) -> list[Linear]:
    """The linear layers of `experts` experts, with `tokens` spread evenly over all."""
    rows = tokens * shape.k // shape.experts
    return [Linear(rows, HIDDEN, 2 * shape.width), Linear(rows, shape.width, HIDDEN)] * experts


def layers_of_a_rank(job: Job, batch: Batch) -> list[Linear]:
    """The products that a job needs, whoever runs it, shared evenly among ranks and experts.

    The blocks see no padding, and the head only tokens with a label. Recomputation repeats a block's forward products
    but for the down projection, whose result backward does not read. With LoRA no weight gets a gradient, nor does the
    first block's input. The adapters' thin products and attention's own are not counted.
    """
    shape, tokens, key_value = SHAPES[job.shape], count_tokens(batch), HIDDEN * KEY_VALUE_HEADS // HEADS
    dense = partial(Linear, tokens // RANKS, HIDDEN, forwards=1 + job.recompute)
    gate_up, down = expert_layers(shape, tokens, 1)
    layers = []
    for block in range(LAYERS):
        layers += [dense(outputs, grad_input=block > 0 or not job.lora) for outputs in (HIDDEN, key_value, key_value)]
        layers += [dense(HIDDEN), dense(shape.experts)]
        layers += [gate_up._replace(forwards=1 + job.recompute), down] * (shape.experts // RANKS)
    layers.append(Linear(count_labels(batch) // RANKS, HIDDEN, VOCABULARY))
    return [layer._replace(grad_weight=not job.lora) for layer in layers]


def products_alone(sizes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """Each layer's products, in both ways of `PRODUCTS`. Each layer has a weight of its own."""
    layers = [Linear(*size) for size in sizes]
    activations = {
        layer: [torch.randn(layer.rows, width).to(dtype) for width in (layer.inputs, layer.outputs) * 2]
        for layer in set(layers)
    }
    weights = [torch.randn(2, layer.outputs, layer.inputs).to(dtype) for layer in layers]

    def run(product: Callable[..., torch.Tensor]) -> None:
        for layer, (weight, to_weight) in zip(layers, weights, strict=True):
            hidden, to_output, to_hidden, output = activations[layer]
            for _ in range(layer.forwards):
                product(hidden, weight.T, out=output)
            if layer.grad_input:
                product(to_output, weight, out=to_hidden)
            if layer.grad_weight:
                product(to_output.T, hidden, out=to_weight)

    ways = torch.mm, lambda left, right, out: matmul.matmul(left, right)
    return {label: partial(run, way) for label, way in zip(PRODUCTS, ways, strict=True)}
