"""Starts the ranks: once for Sennit, and again for stock transformers.

Each gets fresh processes, so that neither inherits the other's peak memory, and a failure of the second loses nothing.
"""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any

from sennit.bench.settings import BenchSettings
from sennit.core.launch import run_ranks
from sennit.core.layout import Layout
from sennit.errors import OptionError, RankError, SennitError
from sennit.train.run import under_torchrun
from sennit.train.settings import TrainOptions

# By name, because only the ranks need transformers.
SENNIT = "sennit.bench.ours:measure_sennit"
STOCK = "sennit.bench.stock:measure_stock"
KERNELS = "sennit.bench.kernel_table:try_kernels"
GROUP_TIMEOUT = timedelta(minutes=30)


def run_benchmark(settings: BenchSettings, options: TrainOptions) -> Any:
    """Gives a `Result`, or with `kernel_table` the `KernelTrials`."""
    on_ranks = _launcher(settings.nproc, options)
    if settings.kernel_table:
        return on_ranks(KERNELS, settings, options)
    result = on_ranks(SENNIT, settings, options)
    if result.stock_micro_batch is None:
        return result
    try:
        return replace(result, stock=on_ranks(STOCK, settings, options, result))
    except SennitError as error:
        return replace(result, stock_note=f"Stock transformers failed: {str(error).strip().splitlines()[-1]}")


def _launcher(nproc: int | None, options: TrainOptions) -> Callable[..., Any]:
    if not under_torchrun():
        Layout.of(nproc or 1, options)
        preload = [name.partition(":")[0] for name in (SENNIT, STOCK)]
        return lambda *call: run_ranks(_call, nproc or 1, *call, preload=preload, group_timeout=GROUP_TIMEOUT)[0]
    ranks = int(os.environ["WORLD_SIZE"])
    if nproc not in (None, local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", ranks))):
        raise OptionError(f"nproc={nproc}, but torchrun started {local_ranks} here. Leave out --nproc.")
    Layout.of(ranks, options)
    return _in_a_child


def _call(name: str, *args: Any) -> Any:
    return resolve_name(name)(*args)


def _in_a_child(*call: Any) -> Any:
    """The child takes this process's place among torchrun's ranks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(_join_torchrun, *call).result()
        except BrokenProcessPool:
            raise RankError(f"Rank {os.environ['RANK']} died, which often means that it ran out of memory.") from None


def _join_torchrun(*call: Any) -> Any:
    from sennit.train.torchrun import torchrun_group

    try:
        with torchrun_group(GROUP_TIMEOUT):
            return _call(*call)
    except SennitError:
        raise
    except Exception:
        raise RankError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}") from None
