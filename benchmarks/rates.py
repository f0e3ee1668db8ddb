"""The default learning rate of each method beside three others, on the real Granite and the tutorial's chats.

Run `python benchmarks/rates.py [METHOD ...]`. It exits with 1 if the default for LoRA ends over 10% above the best
other rate. A full tune needs 20 GiB of memory.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sennit.train.demo import reference_text

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHATS = Path(__file__).parents[1] / "examples/handbook_chats.jsonl"
METHODS = {
    "lora": ("--lora-rank 8", (2e-4, 1e-3, 4e-3)),
    "lora-text": ("--lora-rank 8 --steps 50 --batch 4 --seq-len 128", (2e-4, 2e-3)),
    "full": ("--optimizer lean-adamw --recompute", (1e-5, 5e-5, 1e-4)),
    "dpo-lora": ("--objective dpo --lora-rank 8", (1e-6, 1e-4, 1e-3)),
    "dpo-full": ("--objective dpo --optimizer lean-adamw --recompute", (2e-5,)),
}
TARGET = 1.1


def write_pairs(file: Path) -> Path:
    """Each chat's answer, against the answer to another question."""
    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    others = chats[7:] + chats[:7]
    rows = ({"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in zip(chats, others, strict=True))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def run(method: str, flags: str, rate: float | None) -> tuple[float, dict[str, float]]:
    """The peak rate, and the last step's metrics. A run that has stopped itself has no held-out loss."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_pairs(Path(folder, "pairs.jsonl")) if "dpo" in method else CHATS
        if "text" in method:
            (data := Path(folder, "reference.txt")).write_text(reference_text(), encoding="utf-8")
        command = [sys.executable, "-m", "sennit", "train", MODEL, str(data), "--out", f"{folder}/run", *flags.split()]
        command += ["--held-out", "8", "--precision", "bf16", *(["--lr", str(rate)] if rate else [])]
        metrics = Path(folder, "run/metrics.jsonl")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            # The second measurement is the last. The checkpoint and the export after it are not needed.
            while process.poll() is None and not (metrics.exists() and metrics.read_text().count("held_out_loss") > 1):
                time.sleep(0.1)
            process.kill()
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return max(line.get("lr", 0) for line in lines), lines[-1]


def main() -> int:
    print("| method | rate | steps | held-out loss | the chosen answers' reward |\n|---|---|---|---|---|")
    losses: dict[str, list[float]] = {}
    for method in sys.argv[1:] or METHODS:
        flags, others = METHODS[method]
        for asked in (None, *others):
            rate, last = run(method, flags, asked)
            losses.setdefault(method, []).append(loss := last.get("held_out_loss", float("inf")))
            reward = f"{last['held_out_chosen_reward']:.2f}" if "held_out_chosen_reward" in last else ""
            name = f"{rate:g}{'' if asked else ', the default'}"
            print(f"| {method} | {name} | {last['step']} | {loss:.3f} | {reward} |", flush=True)
    default, *others = losses.get("lora", [0, 0])
    return int(default > TARGET * min(others))


if __name__ == "__main__":
    sys.exit(main())
