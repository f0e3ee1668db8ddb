"""LoRA on Granite over chats: `sennit train` beside TRL's SFTTrainer, on two cores.

Run `make bench-real`. It exits with 1 if Sennit misses a target. To try other settings, name what differs from the
best known ones: `--trl best recompute=yes ranks=2,recompute=yes` runs TRL three times, and the fastest counts.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from results import print_table
from workloads import ENVIRONMENT, LORA_RANK, NO_LABEL

from sennit.core.torch_private import cpu_multiplies

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
HANDBOOK = Path(__file__).parents[1] / "examples/handbook_chats.jsonl"
SPEED_TARGET, MEMORY_TARGET = 1.5, 0.5
CORES, RATE, MOST_EXCHANGES = 2, 1e-4, 8
POLL_SECONDS, SPARE_BYTES = 0.1, 2**30
SHARED_CHOICES = {
    "rows": ("packed", "padded"),
    "precision": ("bf16", "fp32") if cpu_multiplies(torch.bfloat16) else ("fp32", "bf16"),
    "recompute": ("no", "yes"),
    "malloc": ("keeping", "default"),  # Whether glibc keeps freed memory, which saves page faults.
}
CHOICES = {
    "Sennit": {"ranks": ("2", "1"), **SHARED_CHOICES},
    "TRL": {"ranks": ("1", "2"), **SHARED_CHOICES, "experts": ("grouped_mm", "eager")},
}
"""The first value of each is the best known on two cores."""

Setting = dict[str, str]
Messages = list[dict[str, str]]


def make_chats(count: int) -> list[Messages]:
    """Chats of different lengths, each of several of the handbook's questions and answers."""
    handbook, generator = [json.loads(line)["messages"] for line in HANDBOOK.read_text().splitlines()], random.Random(0)
    picks = [generator.sample(handbook, generator.randint(2, MOST_EXCHANGES)) for _ in range(count)]
    return [chats[0][:1] + [message for chat in chats for message in chat[1:]] for chats in picks]


def tokenize(tokenizer: Any, messages: Messages) -> dict[str, list[int]]:
    """With labels on the answers. TRL cannot find those in a template without tags, such as Granite's."""

    def render(count: int, asks: bool = False) -> str:
        return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=asks, tokenize=False)

    tokens = tokenizer.encode(render(len(messages)), add_special_tokens=False)
    labels = [NO_LABEL] * len(tokens)
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            texts = render(place, asks=True), render(place + 1).rstrip()
            answer = slice(*(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts))
            labels[answer] = tokens[answer]
    return {"input_ids": tokens, "labels": labels}


def sennit_command(job: dict[str, Any], folder: Path) -> list[Any]:
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in job["messages"]))
    lengths = [len(chat["input_ids"]) for chat in job["chats"]]
    if job["rows"] == "padded":
        rows, length = len(lengths), max(lengths)
    elif job["ranks"] == "1":
        rows, length = 1, sum(lengths)
    else:  # The shortest length at which the chats, in their order, fill two rows.
        rows, length = 2, min(max(sum(lengths[:cut]), sum(lengths[cut:])) for cut in range(1, len(lengths)))
    flags = {"out": folder / "run", "cache-dir": folder / "cache", "steps": job["steps"], "lr": job["lr"], "warmup": 0}
    flags |= {"batch": rows, "seq-len": length, "lora-rank": job["lora_rank"], "precision": job["precision"]}
    flags |= {"nproc": job["ranks"], "ep": job["ranks"], "packing": job["rows"] == "packed"}
    flags |= {"recompute": job["recompute"] == "yes"}
    words = [f"--{name}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", "sennit", "train", job["model"], folder / "chats.jsonl", *words]


def trl_command(job: dict[str, Any], folder: Path) -> list[Any]:
    (folder / "job.json").write_text(json.dumps(job))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", job["ranks"], "--master-addr", "127.0.0.1"]
    return [sys.executable, *(torchrun if job["ranks"] != "1" else []), Path(__file__).with_name("trl_job.py"), folder]


def resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def watch(process: psutil.Popen, metrics: Path, patience: float) -> dict[str, Any]:
    """Times both trainers from outside, by when each writes a step's line. Gives up on one that is too slow or big."""
    peak, first_step, started, family = 0, None, time.time(), [process]
    try:
        while process.poll() is None:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, resident_bytes(family))
            if first_step is None and metrics.exists() and (status := metrics.stat()).st_size:
                first_step = status.st_mtime
            if psutil.virtual_memory().available < SPARE_BYTES:
                return {"failure": f"ran out of memory at {peak / 2**30:.1f} GiB"}
            if first_step is None and time.time() - started > patience:
                return {"failure": f"took no step in {patience:.0f} s"}
            time.sleep(POLL_SECONDS)
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
    if process.returncode:
        return {"failure": f"exited with {process.returncode}"}
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {
        "seconds": (metrics.stat().st_mtime - first_step) / (len(steps) - 1),
        "peak_gib": peak / 2**30,
        "labels": [step["tokens"] for step in steps],
        "losses": [step["loss"] for step in steps],
    }


def measure(trainer: str, setting: Setting, job: dict[str, Any], patience: float) -> dict[str, Any]:
    environment = os.environ | (ENVIRONMENT if setting["malloc"] == "keeping" else {})
    environment |= {"OMP_NUM_THREADS": str(CORES // int(setting["ranks"])), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        command = (trl_command if trainer == "TRL" else sennit_command)(job | setting, Path(name))
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        result = watch(process, Path(name, "run/metrics.jsonl"), patience)
        if "failure" in result:
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
    print(f"{trainer} with {describe(setting)}: {result}", flush=True)
    return {"trainer": trainer, "setting": setting, **result}


def describe(setting: Setting) -> str:
    return ",".join(f"{key}={value}" for key, value in setting.items())


def parse_setting(trainer: str, text: str) -> Setting:
    choices = CHOICES[trainer]
    setting = {key: values[0] for key, values in choices.items()}
    for key, _, value in (item.partition("=") for item in text.split(",") if text != "best"):
        if value not in choices.get(key, ()):
            raise argparse.ArgumentTypeError(f"{key}={value} is not among {trainer}'s choices: {choices}")
        setting[key] = value
    return setting


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for trainer, choices in CHOICES.items():
        parser.add_argument(
            f"--{trainer.lower()}",
            nargs="*",
            type=lambda text, trainer=trainer: parse_setting(trainer, text),
            default=[parse_setting(trainer, "best")],
            help=f"settings to run, or none to skip it: best, or KEY=VALUE,... from {choices}",
        )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for a first step")
    parser.add_argument("--json", type=Path, help="where to write the results")
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.chats < 2 or arguments.chats % 2:
        parser.error("--steps must be 2 or more, since the first is not timed, and --chats even, for two ranks.")
    return arguments


def report(runs: list[dict[str, Any]], labels: int) -> bool:
    """Returns whether Sennit meets both targets against TRL's fastest setting."""
    finished = [run for run in runs if "failure" not in run]
    if not finished:
        return False
    rows = [
        {
            "": run["trainer"],
            "settings": describe(run["setting"]),
            "seconds a step": f"{run['seconds']:.1f}",
            "label tokens a second": f"{labels / run['seconds']:.1f}",
            "peak GiB": f"{run['peak_gib']:.1f}",
            "first loss": f"{run['losses'][0]:.4f}",
        }
        for run in finished
    ]
    print_table(rows)
    for run in finished:
        if set(run["labels"]) != {labels}:
            sys.exit(f"{run['trainer']}'s steps had {run['labels']} label tokens, and the chats have {labels}.")
    fastest = {run["trainer"]: run for run in sorted(finished, key=lambda run: -run["seconds"])}
    if len(fastest) < len(CHOICES):
        return len(finished) == len(runs)
    ours, theirs = fastest["Sennit"], fastest["TRL"]
    speed, memory = theirs["seconds"] / ours["seconds"], ours["peak_gib"] / theirs["peak_gib"]
    print(f"\nSennit trains {speed:.2f} times TRL's label tokens a second. The target is {SPEED_TARGET}.")
    print(f"It needs {memory:.2f} of TRL's memory. The target is under {MEMORY_TARGET}.")
    return speed >= SPEED_TARGET and memory < MEMORY_TARGET


def main() -> int:
    arguments = parse_arguments()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    # Each step is an epoch. So both trainers have the same chats in it, however they shuffle and pack.
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(arguments.model), make_chats(arguments.chats)
    chats = [tokenize(tokenizer, each) for each in messages]
    lengths = [len(chat["input_ids"]) for chat in chats]
    labels = sum(label != NO_LABEL for chat in chats for label in chat["labels"])
    print(f"A step has {sum(lengths)} tokens in chats of {lengths}, and {labels} have a label.", flush=True)
    job = {"model": arguments.model, "messages": messages, "chats": chats, "steps": arguments.steps}
    job |= {"lr": RATE, "lora_rank": LORA_RANK}
    runs = [
        measure(trainer, setting, job, arguments.patience)
        for trainer in CHOICES
        for setting in getattr(arguments, trainer.lower())
    ]
    if arguments.json:
        arguments.json.write_text(json.dumps(runs, indent=1))
    return int(not report(runs, labels))


if __name__ == "__main__":
    sys.exit(main())
