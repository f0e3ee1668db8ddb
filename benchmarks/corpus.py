"""Large corpora: what a resume costs, what each rank reads, and how tokenizing grows with the cores.

Run `python benchmarks/corpus.py`. It needs 7 GB of temporary room, downloads Granite's tokenizer, and exits with 1 if
it misses a target. Name `resume` or `cores` to run only that part.
"""

import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from data import TOKENIZER, peak_mebibytes, write_chats
from results import print_table

from sennit.core.launch import run_ranks

SIZES, DOCUMENT, TURNS = (10**8, 10**9), 1000, 5
GROWTH_TARGET, SHARE_TARGET, CORES_TARGET = 1.2, 0.3, 1.7
CHATS, SHARDS, CORES_TURNS = 12_000, 8, 7


def write_megatron(prefix: Path, tokens: int) -> None:
    from sennit.data.megatron import HEADER, MAGIC

    chance, count = np.random.default_rng(0), tokens // DOCUMENT
    with prefix.with_suffix(".bin").open("wb") as file:
        for _ in range(tokens // 10**7):
            file.write(chance.integers(0, 256, 10**7, np.uint16).tobytes())
    tables = np.full(count, DOCUMENT, "<i4"), 2 * DOCUMENT * np.arange(count), np.arange(count + 1)
    content = HEADER.pack(MAGIC, 1, 8, count, count + 1) + b"".join(table.tobytes() for table in tables)
    prefix.with_suffix(".idx").write_bytes(content)


def train(folder: Path, name: str, out: str, steps: int) -> tuple[float, float, int]:
    """The seconds to the first step without the imports, the peak MiB, and the bytes that it has read of the cache."""
    import sennit.train.loop  # noqa: F401
    from sennit import Engine
    from sennit.cli import main
    from sennit.core import storage

    step, reached = Engine.step, []

    def timed(*args: object, **keywords: object) -> object:
        reached.append(time.perf_counter())
        return step(*args, **keywords)

    line = ["train", folder / "model", folder / name, "--out", folder / out, "--cache-dir", folder / "cache"]
    line += ["--steps", steps, "--batch", 8, "--seq-len", 128, "--lr", 1e-3, "--from-scratch"]
    with (
        mock.patch.object(Engine, "step", timed),
        mock.patch.object(storage, "read_range", side_effect=storage.read_range) as read,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        started = time.perf_counter()
        assert main(list(map(str, line))) == 0
    ranges = (call.args for call in read.call_args_list)
    return (
        reached[0] - started,
        peak_mebibytes(),
        sum(stop - start for file, start, stop in ranges if "cache" in file.parts),
    )


def measure_resumes(folder: Path, fresh: ProcessPoolExecutor) -> bool:
    from sennit.train.demo import write_untrained_model

    write_untrained_model(folder / "model", hidden_size=32, moe_intermediate_size=16)
    firsts, resumes = {}, {size: [] for size in SIZES}
    for size in SIZES:
        write_megatron(folder / str(size), size)
        firsts[size] = fresh.submit(train, folder, str(size), f"run-{size}", 1).result()[0]
    for turn in range(TURNS):
        for size in SIZES:
            resumes[size].append(fresh.submit(train, folder, str(size), f"run-{size}", 2 + turn).result())
    seconds, peaks = ([statistics.median(each[at] for each in resumes[size]) for size in SIZES] for at in (0, 1))
    print_table(
        [
            {
                "tokens": f"{size:,}",
                "first start, s": f"{firsts[size]:.1f}",
                "resume, s": f"{time:.2f}",
                "peak MiB": f"{peak:.0f}",
            }
            for size, time, peak in zip(SIZES, seconds, peaks, strict=True)
        ]
    )
    read = [each[2] for each in run_ranks(train, 4, folder, str(SIZES[0]), "four", 20)]
    alone = run_ranks(train, 1, folder, str(SIZES[0]), "one", 20)[0][2]
    print(f"Of the bytes that one rank reads, each of four reads at most {max(read) / alone:.1%}.")
    return max(seconds[1] / seconds[0], peaks[1] / peaks[0]) < GROWTH_TARGET and max(read) <= SHARE_TARGET * alone


def tokenize(path: Path, cores: int) -> float:
    """Tokens a second."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    from transformers import AutoTokenizer

    from sennit.data import shards
    from sennit.data.mix import prepare
    from sennit.data.options import DataOptions
    from sennit.data.target import Target

    shards.SHARD_BYTES = path.stat().st_size // SHARDS + 1
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shutil.rmtree(cache := path.parent / "tokens", ignore_errors=True)
    started = time.perf_counter()
    mix = prepare(str(path), Target(tokenizer, 4096, len(tokenizer), True), DataOptions(cache_dir=cache), seed=0)
    return mix.parts[0].corpus.facts["tokens"] / (time.perf_counter() - started)


def measure_cores(folder: Path, fresh: ProcessPoolExecutor) -> bool:
    write_chats(path := folder / "chats.jsonl", CHATS, answers=1)
    turns = [[fresh.submit(tokenize, path, cores).result() for cores in (1, 2)] for _ in range(CORES_TURNS)]
    print_table(
        [{"tokens/s, one core": f"{one:,.0f}", "two": f"{two:,.0f}", "ratio": f"{two / one:.2f}"} for one, two in turns]
    )
    return statistics.median(two / one for one, two in turns) >= CORES_TARGET


def main() -> int:
    parts = {"resume": measure_resumes, "cores": measure_cores}
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        results = [parts[name](Path(folder), fresh) for name in sys.argv[1:] or parts]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
