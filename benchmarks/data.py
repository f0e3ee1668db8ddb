"""Time to prepare data, and memory to prepare and serve it, with ten times as much.

Run `python benchmarks/data.py`. It exits with 1 if time grows more than 13 times, or memory by more than a tenth.
"""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROWS, SEQ_LEN = 2_000, 512


def write_rows(path: Path, rows: int) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghij", k=5)) for _ in range(1000)]
    with path.open("w") as file:
        for _ in range(rows):
            prompt, answer = (" ".join(generator.choices(words, k=count)) for count in (10, 60))
            row = json.dumps({"prompt": prompt, "completion": answer})
            print(row if path.suffix == ".jsonl" else f"{prompt} {answer}", file=file)


def mebibytes(name: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def measure(path: Path) -> tuple[float, float, float]:
    """Processor seconds and peak memory to prepare, and the process's own memory after serving an epoch."""
    from transformers import AutoTokenizer

    from sennit.data.cache import prepare
    from sennit.data.options import DataOptions
    from sennit.train.demo import write_untrained_model

    write_untrained_model(path.parent / "model")
    tokenizer = AutoTokenizer.from_pretrained(path.parent / "model")
    options, start = DataOptions(cache_dir=path.parent / "cache"), time.process_time()
    corpus = prepare(str(path), tokenizer, options, seq_len=SEQ_LEN, seed=0, vocabulary=256, separates_documents=True)
    seconds, peak = time.process_time() - start, mebibytes("VmHWM")
    for place in range(0, corpus.sequences, 16):
        corpus.batch(place, 16)
    return seconds, peak, mebibytes("RssAnon")


def main() -> int:
    print("| file | MB | seconds to prepare | peak MiB to prepare | own MiB after an epoch |\n|---|---|---|---|---|")
    is_met = True
    fresh_processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh_processes:
        for name in ("pairs.jsonl", "text.txt"):
            path, results = Path(folder, name), []
            for rows in (ROWS, 10 * ROWS):
                write_rows(path, rows)
                seconds, peak, own = fresh_processes.submit(measure, path).result()
                results.append((seconds, peak, own))
                print(f"| {name} | {path.stat().st_size / 1e6:.1f} | {seconds:.2f} | {peak:.0f} | {own:.0f} |")
            slower, *larger = (large / small for small, large in zip(*results, strict=True))
            print(f"| ratio | 10 | {slower:.1f} | {larger[0]:.2f} | {larger[1]:.2f} |")
            is_met &= slower <= 13 and max(larger) <= 1.1
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
