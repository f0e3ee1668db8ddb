"""Granite 3.1 1B-A400M with 24 and 16 of its 32 experts: held-out loss by each score, and what healing wins back.

Run `python benchmarks/pruning.py FOLDER`. It downloads the model, runs in bf16 in one process, and leaves about 10 GB
in the folder. Healing is `examples/recipes/granite-1b-heal.toml`. It exits with 1 if it misses a target.
"""

import gc
import json
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from sennit import open_model
from sennit.core.world import World
from sennit.data.options import DataOptions
from sennit.pruning.pruner import Pruner
from sennit.pruning.settings import PruneJob, PruneSettings
from sennit.pruning.source import PrunableModel
from sennit.pruning.writing import write_model
from sennit.train.settings import TrainOptions

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECIPE = Path(__file__).resolve().parents[1] / "examples/recipes/granite-1b-heal.toml"
SIZES = (24, 16)
SEQ_LEN, SCORED_SEQUENCES, HELD_OUT_PASSAGES, PASSAGE_CHARACTERS = 256, 32, 24, 400
HEALING = ["--steps", "24", "--batch", "2", "--seq-len", str(SEQ_LEN)]


def write_data(folder: Path) -> tuple[str, str]:
    """Passages of Python's reference manual. Its topics repeat each other, so each paragraph is taken only once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    passages = [""]
    for paragraph in paragraphs:
        if len(passages[-1]) >= PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += f"{paragraph}\n"
    random.Random(0).shuffle(passages)
    files = folder / "train.jsonl", folder / "held_out.jsonl"
    for file, part in zip(files, (passages[HELD_OUT_PASSAGES:], passages[:HELD_OUT_PASSAGES]), strict=True):
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return str(files[0]), str(files[1])


def main(folder: Path) -> bool:
    folder.mkdir(parents=True)
    data, held_out = write_data(folder)
    settings = PruneSettings(GRANITE, data, sequences=SCORED_SEQUENCES, seq_len=SEQ_LEN)
    prunable = PrunableModel(settings)
    job = PruneJob(settings, TrainOptions(precision="bf16"), DataOptions(eval_data=held_out))
    pruner = Pruner(job, prunable, World.join())
    scores, whole = pruner.measure_whole()
    print(
        f"32 experts: {whole:.3f}. Scored on {scores.frequency[0].sum() / prunable.router.k:,.0f} tokens.", flush=True
    )

    losses = {}
    for size in SIZES:
        for score in ("reap", "frequency", "random"):
            kept = pruner.choose(scores, score, size)
            losses[size, score] = pruner.loss_of(prunable.open(kept))
            print(f"{size} experts by {score}: {losses[size, score]:.3f}", flush=True)
        smaller = prunable.keeping(pruner.choose(scores, "reap", size))
        write_model(smaller, prunable.source, {}, World.join(), folder / f"pruned-{size}")
    is_met = all(losses[size, "reap"] < min(losses[size, "frequency"], losses[size, "random"]) for size in SIZES)

    for size in SIZES:
        gc.collect()
        run = folder / f"healed-{size}"
        inputs = ["--config", RECIPE, "--model", folder / f"pruned-{size}", "--data", data, "--out", run]
        subprocess.run([sys.executable, "-m", "sennit", "train", *inputs, *HEALING], check=True)
        healed = pruner.loss_of(open_model(run / "model"))
        won_back = (losses[size, "reap"] - healed) / (losses[size, "reap"] - whole)
        print(f"{size} experts, healed: {healed:.3f}, which wins back {won_back:.0%} of the rise", flush=True)
        is_met &= won_back >= 0.5
    return is_met


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
