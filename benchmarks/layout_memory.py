"""A rank's peak memory under tensor and pipeline parallelism, as glibc's malloc counts it.

Run `python benchmarks/layout_memory.py`. It exits with 1 unless the peak falls along each of `FALLING`.
"""

import ctypes
import gc
import itertools
import os
import sys
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import sennit
from sennit.core.launch import run_ranks

MICRO_BATCHES, LENGTH, HIDDEN = 8, 64, 128
MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
# MKL would keep its work space, and oneDNN a kernel for each shape, whatever the size of the model.
ENVIRONMENT = {
    "MKL_DISABLE_FAST_MM": "1",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    "LRU_CACHE_CAPACITY": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


class Case(NamedTuple):
    ranks: int
    tp: int = 1
    pp: int = 1
    zero: int = 1
    schedule: str = "1f1b"


FALLING = {
    "pp": [Case(1), Case(2, pp=2), Case(4, pp=4)],
    "tp": [Case(1), Case(2, tp=2), Case(4, tp=4)],
    "GPipe to 1F1B": [Case(2, pp=2, schedule="gpipe"), Case(2, pp=2)],
    "zero, with pp=2": [Case(4, pp=2, zero=zero) for zero in (1, 2, 3)],
}


def after_one_step(case: Case, hidden: int, rows: int) -> tuple[sennit.Engine, dict[str, torch.Tensor]]:
    config = LlamaConfig(
        vocab_size=8 * hidden,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=16,
        num_attention_heads=4,
    )
    model = sennit.open_model(config)
    options = {name: value for name, value in case._asdict().items() if name != "ranks"}
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), micro_batch=1, **options)
    shape = (rows * engine.data_ranks, LENGTH)
    ids = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    engine.step(batch)
    return engine, batch


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in MALLINFO_FIELDS.split()]


class PeakMemory(TorchDispatchMode):
    """Asks malloc after every tensor operation, so it also sees buffers that only C++ holds."""

    def __init__(self) -> None:
        super().__init__()
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = MallocInfo
        self.start = self.peak = self._in_use()

    def _in_use(self) -> int:
        info = self._mallinfo()
        return info.uordblks + info.hblkhd

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.peak = max(self.peak, self._in_use())
        return result


def measure(case: Case) -> float:
    """This rank's peak MiB in the second step, when the optimizer has its state."""
    # A tiny model first, so that the code which a step loads is not counted.
    with PeakMemory():
        after_one_step(case, hidden=16, rows=case.pp)
    gc.collect()
    memory = PeakMemory()
    engine, batch = after_one_step(case, HIDDEN, MICRO_BATCHES)
    with memory:
        engine.step(batch)
    return (memory.peak - memory.start) / 2**20


def main() -> int:
    os.environ.update(ENVIRONMENT)
    print("| ranks | `tp` | `pp` | `zero` | `schedule` | peak MiB | of one process |")
    print("|---" * 7 + "|")
    peaks = {}
    for case in dict.fromkeys(itertools.chain(*FALLING.values())):
        peaks[case] = max(run_ranks(measure, case.ranks, case, timeout=900, preload=[LlamaForCausalLM.__module__]))
        print(f"| {' | '.join(map(str, case))} | {peaks[case]:.1f} | {peaks[case] / peaks[Case(1)]:.0%} |", flush=True)
    falls = {name: all(peaks[a] > peaks[b] for a, b in itertools.pairwise(cases)) for name, cases in FALLING.items()}
    print("", *(f"{name}: {'falls' if fell else 'DOES NOT FALL'}" for name, fell in falls.items()), sep="\n")
    return int(not all(falls.values()))


if __name__ == "__main__":
    sys.exit(main())
