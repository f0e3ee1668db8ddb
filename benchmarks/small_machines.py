"""Large jobs in little memory, and what the savings cost in loss. Each part takes several minutes on two cores.

Run `python benchmarks/small_machines.py [PART ...]`. It exits with 1 if a part misses its target. `gpt-oss` writes
14 GB to the temporary folder, and the parts with Granite download it.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import sennit
from sennit.cli import main as sennit_command
from sennit.core.launch import run_ranks
from sennit.core.memory import peak_memory
from sennit.model.lora import add_lora
from sennit.train import demo

GIB = 2**30
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHATS = Path(__file__).parents[1] / "examples/handbook_chats.jsonl"


def write_gpt_oss_20b(folder: Path) -> None:
    """The release's config, names, shapes and types, with random values. The layers' values are alike."""
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.GptOssForCausalLM(config).state_dict().items()}
    config.update({"architectures": ["GptOssForCausalLM"], "quantization_config": {"quant_method": "mxfp4"}})
    config.save_pretrained(folder)
    files, drawn = {}, {}
    for number, (name, shape) in enumerate(shapes.items()):
        if shape not in drawn and len(shape) == 3:
            blocks = torch.randint(256, (shape[0], shape[2], shape[1] // 32, 16), dtype=torch.uint8)
            drawn[shape] = {"_blocks": blocks, "_scales": torch.full(blocks.shape[:3], 119, dtype=torch.uint8)}
        elif shape not in drawn:
            drawn[shape] = {"": torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)}
        tensors = {name + suffix: each + 1 if "norm" in name else each for suffix, each in drawn[shape].items()}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def lora_steps(folder: Path) -> tuple[list[float], float, int]:
    model = add_lora(sennit.open_model(folder), 8)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), precision="bf16", recompute=True)
    ids, start = torch.randint(200_000, (1, 512), generator=torch.manual_seed(0)), time.perf_counter()
    losses = [engine.step({"input_ids": ids, "labels": ids}).loss for _ in range(2)]
    return losses, (time.perf_counter() - start) / 2, peak_memory(engine.device)


def gpt_oss(folder: Path) -> bool:
    run_ranks(write_gpt_oss_20b, 1, folder)
    ((losses, seconds, peak),) = run_ranks(lora_steps, 1, folder)
    print(f"gpt-oss-20b: losses {losses}, {seconds:.0f} s a step, and a peak of {peak / GIB:.1f} GiB resident.")
    return losses[1] < losses[0] and peak <= 16 * GIB


def train(out: Path, *arguments: object) -> list[dict]:
    assert sennit_command(["train", *map(str, arguments), "--out", str(out)]) == 0
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def full_steps() -> tuple[list[float], int]:
    model, tokenizer = sennit.open_model(GRANITE), transformers.AutoTokenizer.from_pretrained(GRANITE)
    optimizer = sennit.optim.LeanAdamW(model.parameters(), lr=2e-5)
    engine = sennit.parallelize(model, optimizer, ep=2, precision="bf16", recompute=True, clip=1.0)
    ids = torch.tensor(tokenizer.encode(demo.reference_text()[:5000])[:512]).view(2, 256)
    return [engine.step({"input_ids": ids, "labels": ids}).loss for _ in range(3)], peak_memory(engine.device)


def full_tune(_: Path) -> bool:
    (losses, _), peaks = (results := run_ranks(full_steps, 2))[0], [peak for _, peak in results]
    print(f"All of Granite: losses {losses}, and the two ranks' peaks add up to {sum(peaks) / GIB:.1f} GiB resident.")
    return losses[-1] < losses[0] and sum(peaks) <= 24 * GIB


def qlora(folder: Path) -> bool:
    recipe = "--held-out 8 --epochs 1 --batch 2 --seq-len 256 --lr 1e-3 --lora-rank 8 --precision bf16 --nproc 2 --ep 2"
    runs = {"bf16": [], "nf4": ["--quantize", "nf4"]}
    lines = [train(folder / name, GRANITE, CHATS, *recipe.split(), *flags) for name, flags in runs.items()]
    for name, (first, *_, last) in zip(runs, lines, strict=True):
        size = sum(path.stat().st_size for path in (folder / name).glob("checkpoints/*/*"))
        losses = f"{first['held_out_loss']:.3f} to {last['held_out_loss']:.3f}"
        print(f"{name}: held-out loss {losses} in {last['step']} steps. A checkpoint has {size / 1e6:.0f} MB.")
    return lines[1][-1]["held_out_loss"] <= 1.1 * lines[0][-1]["held_out_loss"]


def lean_demo(folder: Path) -> bool:
    demo.write_untrained_model(folder / "model")
    (text := folder / "text.txt").write_text(demo.reference_text(), encoding="utf-8")
    recipe = f"--steps {demo.STEPS} --batch {demo.BATCH} --seq-len {demo.SEQ_LEN} --lr 6e-3 --from-scratch"
    means = []
    for optimizer in ("adamw", "lean-adamw"):
        flags = [*recipe.split(), "--nproc", 2, "--ep", 2, "--micro-batch", demo.BATCH // 2, "--optimizer", optimizer]
        runs = [
            train(folder / f"{optimizer}-{seed}", folder / "model", text, *flags, "--seed", seed) for seed in range(3)
        ]
        ends = [statistics.fmean(line["loss"] for line in lines[-20:]) for lines in runs]
        print(f"{optimizer}: the last 20 steps' loss for each seed is {', '.join(f'{end:.4f}' for end in ends)}.")
        means.append(statistics.fmean(ends))
    return abs(means[1] / means[0] - 1) <= 0.01


PARTS = {"gpt-oss": gpt_oss, "full-tune": full_tune, "qlora": qlora, "lean-demo": lean_demo}


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    missed = []
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            missed += [] if PARTS[name](Path(folder)) else [name]
    print(f"Missed: {', '.join(missed)}." if missed else "All targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
