"""Starts a run: on ranks of its own, on torchrun's, or in this process."""

import os
from pathlib import Path

from sennit.errors import OptionError
from sennit.launch import run_ranks
from sennit.layout import Layout
from sennit.train.folder import RunFolder
from sennit.train.settings import Settings, TrainOptions
from sennit.train.text import read_text

RANK_MODULES = ("sennit.train.loop",)


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_training(settings: Settings, options: TrainOptions) -> None:
    if under_torchrun():
        _join_torchrun(settings, options)
        return
    nproc = settings.nproc or 1
    # These need no torch, so a mistake in them shows at once. The ranks check the rest before they write anything.
    Layout.of(nproc, options)
    read_text(settings.data)
    RunFolder(settings.out).check(settings.overwrite, [Path(settings.model), settings.data])
    if nproc == 1:
        _train_here(settings, options)
    else:
        run_ranks(_train_here, nproc, settings, options, preload=RANK_MODULES)


def _join_torchrun(settings: Settings, options: TrainOptions) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if settings.nproc not in (None, local_ranks):
        raise OptionError(f"nproc={settings.nproc}, but torchrun started {local_ranks} here. Leave out --nproc.")
    Layout.of(ranks, options)
    _train_here(settings, options)

    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _train_here(settings: Settings, options: TrainOptions) -> None:
    from sennit.train.loop import train_rank

    train_rank(settings, options)
