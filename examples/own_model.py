"""A small language model of your own, with MoE layers. It learns Python's reference manual, byte by byte.

python examples/own_model.py
torchrun --nproc-per-node 2 examples/own_model.py --ep 2
"""

import argparse
from pydoc_data.topics import topics
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn

import sennit
from sennit.moe import MoE

BYTES, HIDDEN, HEADS, LENGTH, ROWS = 256, 64, 4, 64, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.moe = MoE(HIDDEN, num_experts=8, k=2, width=128)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [rows, heads, length, hidden / heads]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.moe(self.moe_norm(hidden)).output


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(BYTES, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, BYTES)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(input_ids) + self.positions.weight[: input_ids.shape[1]]
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


def summed_loss(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small MoE language model.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--balance", default="layer", choices=["layer", "bias", "none"])
    options = vars(parser.parse_args())
    steps = options.pop("steps")

    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    engine = sennit.parallelize(model, optimizer, loss_fn=summed_loss, micro_batch=4, clip=1.0, **options)

    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)
    # Every rank draws the same rows, and the engine shares them out.
    generator = torch.Generator().manual_seed(0)
    for step in range(1, steps + 1):
        rows = windows[torch.randint(len(windows), (ROWS,), generator=generator)]
        report = engine.step({"input_ids": rows[:, :-1], "labels": rows[:, 1:]})
        if engine.rank == 0 and (step in (1, steps) or step % 20 == 0):
            busiest = max(max(layer) / fmean(layer) for layer in report.tokens_per_expert)
            print(f"step {step}  loss {report.loss:.4f}  busiest expert {busiest:.2f} times the mean")


if __name__ == "__main__":
    main()
