"""A DPO step beside TRL's at each of its settings. Both have the reference's log-probabilities already.

Run `python benchmarks/dpo.py`. It exits with 1 unless Sennit is twice as fast as the fastest.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import datasets
import tokenizers
import torch
import transformers
import trl
from workloads import ENVIRONMENT, use_one_matmul_library

import sennit
from sennit.core.launch import run_ranks
from sennit.losses.preference import PreferenceLoss, count_pairs

PAIRS, PROMPT, ANSWER, WORDS, STEPS, WARM_UP, ROUNDS, TARGET = 4, 192, 64, 8192, 6, 2, 3, 2.0
SIZES = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "vocab_size": WORDS}
IDS = torch.randint(1, WORDS, (PAIRS, 2, PROMPT + ANSWER), generator=torch.manual_seed(0))
IDS[:, 1, :PROMPT], IDS[..., -1] = IDS[:, 0, :PROMPT], 0


def stock_model(experts: str = "eager") -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)


def ours(ranks: int) -> tuple[float, float]:
    """The median seconds of a step, and the last loss."""
    torch.set_num_threads(2 // ranks)
    use_one_matmul_library()
    model, ids, seconds = stock_model(), IDS.flatten(0, 1), []
    objective = {"token_loss_fn": PreferenceLoss(), "count_fn": count_pairs, "rows_together": 2}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    engine = sennit.parallelize(model, optimizer, ep=ranks, clip=1.0, **objective)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)}
    batch["reference_log_probs"] = engine.log_probs(batch).sum(1)
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = engine.step(batch).loss
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:]), loss


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def save_pairs(folder: str) -> None:
    """TRL's ranks share the reference's log-probabilities through a file beside the data."""

    def text(ids: torch.Tensor) -> str:
        return "".join(f" w{each}" for each in ids.tolist())

    rows = [{"prompt": text(a[:PROMPT]), "chosen": text(a[PROMPT:]), "rejected": text(b[PROMPT:])} for a, b in IDS]
    datasets.Dataset.from_list(rows).save_to_disk(folder)


def theirs(ranks: int, experts: str, pairs: str) -> tuple[float, float]:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    if ranks == 1:
        torch.distributed.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            folder,
            **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "precompute_ref_log_probs": True},
            **{"learning_rate": 1e-6, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"},
            **{"max_steps": STEPS, "per_device_train_batch_size": PAIRS // ranks, "logging_steps": 1},
            **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "ddp_find_unused_parameters": False},
            ddp_backend="gloo" if ranks > 1 else None,
            router_aux_loss_coef=0.0,  # Its default adds a balance term, which the Sennit side does not compute.
        )
        data, clock = datasets.load_from_disk(pairs), Clock()
        trainer = trl.DPOTrainer(
            stock_model(experts), args=config, train_dataset=data, processing_class=tokenizer, callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        torch.set_num_threads(2 // ranks)
        trainer.train()
    return statistics.median(clock.seconds[WARM_UP:]), trainer.state.log_history[STEPS - 1]["loss"]


def run_theirs(ranks: int, experts: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as pairs:
        save_pairs(pairs)
        return run_ranks(theirs, ranks, ranks, experts, pairs)[0]


def main() -> int:
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="")
    contenders = {"Sennit, 2 ranks, ep=2": lambda: run_ranks(ours, 2, 2)[0]}
    for ranks, experts in itertools.product((2, 1), ("grouped_mm", "eager")):
        contenders[f"TRL, {ranks} of {2 // ranks} threads, {experts}"] = partial(run_theirs, ranks, experts)
    runs = {name: [run()] for name, run in contenders.items()}
    # A machine's speed drifts, so those that could win take turns.
    fastest_peer = min(its[0][0] for its in list(runs.values())[1:])
    for _, name in itertools.product(range(ROUNDS - 1), runs):
        if runs[name][0][0] < 1.5 * fastest_peer:
            runs[name].append(contenders[name]())
    print("| | seconds a step, in each round | last loss |\n|---|---|---|")
    for name, its in runs.items():
        print(f"| {name} | {', '.join(f'{seconds:.2f}' for seconds, _ in its)} | {its[0][1]:.4f} |")
    own, *others = (statistics.median(seconds for seconds, _ in its) for its in runs.values())
    print(f"Sennit is {min(others) / own:.2f} times as fast as the fastest.")
    return int(min(others) < TARGET * own)


if __name__ == "__main__":
    sys.exit(main())
