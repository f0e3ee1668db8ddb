"""The peak memory of the head and the loss, forward and backward, with a large vocabulary.

Run `python benchmarks/loss.py`. It exits with 1 if Sennit needs more than a quarter of what the stock model needs,
or if a `token_loss_fn` needs more than 1.2 times what the built-in loss does.
"""

import copy
import sys

import torch
from layout_memory import PeakMemory
from transformers import LlamaConfig, LlamaForCausalLM

import sennit

VOCABULARY, ROWS, LENGTH, HIDDEN, TARGET = 150_000, 8, 256, 512, 0.25


def main() -> int:
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stock = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).requires_grad_(False)
    # Backward then has to find both the head's gradient and that of its input, and nothing else.
    stock.lm_head.requires_grad_()
    stock.model.norm.requires_grad_()
    model, other = copy.deepcopy(stock), copy.deepcopy(stock)
    by_token = sennit.parallelize(other, torch.optim.SGD(other.parameters()), token_loss_fn=lambda each, _: -each.sum())
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters()))
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH))
    batch = {"input_ids": ids, "labels": ids}

    def stock_pass() -> float:
        loss = stock(**batch, use_cache=False).loss
        loss.backward()
        return loss.item()

    print("| | peak MiB | loss |\n|---|---|---|")
    peaks = []
    runs = {"transformers": stock_pass, "Sennit": lambda: engine.forward_backward(batch).loss}
    for label, run in (runs | {"token_loss_fn": lambda: by_token.forward_backward(batch).loss}).items():
        with PeakMemory() as memory:
            loss = run()
        peaks.append(memory.peak - memory.start)
        print(f"| {label} | {peaks[-1] / 2**20:.0f} | {loss:.5f} |")
    print(f"\nSennit needs {peaks[1] / peaks[0]:.0%} of the stock peak.")
    return int(peaks[1] > TARGET * peaks[0] or peaks[2] > 1.2 * peaks[1])


if __name__ == "__main__":
    sys.exit(main())
