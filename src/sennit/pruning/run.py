"""Starts a pruning as `train/run.py` starts a run: on ranks of its own, on torchrun's, or in this process."""

import os
from datetime import timedelta

from sennit.core.launch import run_ranks
from sennit.core.layout import Layout
from sennit.data.sources import find_files
from sennit.errors import OptionError
from sennit.pruning.settings import PruneJob
from sennit.train.run import under_torchrun

RANK_MODULES = ("sennit.pruning.command",)
GROUP_TIMEOUT = timedelta(hours=2)
"""How long a collective may wait. A rank waits while others read or write their share of a large model."""


def run_pruning(job: PruneJob) -> None:
    if under_torchrun():
        return _join_torchrun(job)
    settings = job.settings
    nproc = settings.nproc or 1
    # These need no torch, so a mistake in them shows at once.
    Layout.of(nproc, job.options)
    for source in (settings.data, *(each.source for each in job.data.mixed)):
        find_files(source, job.data.split, job.data.cache)
    if nproc == 1:
        return _prune_here(job)
    run_ranks(_prune_here, nproc, job, preload=RANK_MODULES, group_timeout=GROUP_TIMEOUT)


def _join_torchrun(job: PruneJob) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if job.settings.nproc not in (None, local_ranks):
        raise OptionError(f"nproc={job.settings.nproc}, but torchrun started {local_ranks} here. Leave out --nproc.")
    Layout.of(ranks, job.options)

    from sennit.train.torchrun import torchrun_group

    with torchrun_group(GROUP_TIMEOUT):
        _prune_here(job)


def _prune_here(job: PruneJob) -> None:
    from sennit.pruning.command import prune_rank

    prune_rank(job)
