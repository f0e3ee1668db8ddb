"""Starts a run: on ranks of its own, on torchrun's, or in this process."""

import os
from datetime import timedelta
from importlib.util import find_spec

from sennit.core.launch import run_ranks
from sennit.core.layout import Layout
from sennit.data.sources import find_files
from sennit.errors import OptionError
from sennit.train.folder import RunFolder
from sennit.train.settings import Job
from sennit.train.slurm import requeue_at_warning, was_requeued
from sennit.train.stopping import StopRequest

RANK_MODULES = ("sennit.train.loop",)


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_training(job: Job) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    settings = job.settings
    for name in settings.trackers:
        if not find_spec(name):
            raise OptionError(f"--report-to {name} needs that package. Install it with: pip install {name}")
    if settings.overwrite and was_requeued():
        raise OptionError(
            f"Slurm has requeued this job, and --overwrite would erase what it has saved in {settings.out}. "
            "Submit it again without that flag, and it resumes."
        )
    stopped_by = _join_torchrun(job) if under_torchrun() else _start_ranks(job)
    return 128 + stopped_by if stopped_by else 0


def _start_ranks(job: Job) -> int:
    settings = job.settings
    nproc = settings.nproc or 1
    # These need no torch, so a mistake in them shows at once. The ranks check the rest before they write anything.
    Layout.of(nproc, job.options)
    for source in () if job.rl.verifiers else (settings.data, *(each.source for each in job.data.mixed)):
        find_files(source, job.data.split, job.data.cache)
    job.rl.require_files()
    RunFolder(settings.out).check(settings.overwrite, job.inputs())
    if nproc == 1:
        return _train_here(job)
    with StopRequest() as stop:
        stopped_by = run_ranks(
            _train_here,
            nproc,
            job,
            preload=RANK_MODULES,
            should_stop=lambda: stop.signal,
            group_timeout=_group_timeout(job),
        )[0]
    return stopped_by and (stop.signal or stopped_by)


def _join_torchrun(job: Job) -> int:
    requeue_at_warning()
    ranks = int(os.environ["WORLD_SIZE"])
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if job.settings.nproc not in (None, local_ranks):
        raise OptionError(f"nproc={job.settings.nproc}, but torchrun started {local_ranks} here. Leave out --nproc.")
    if job.settings.overwrite and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise OptionError("With --overwrite, each of torchrun's restarts would erase the run. Use a new --out instead.")
    Layout.of(ranks, job.options)

    from sennit.train.torchrun import torchrun_group

    with torchrun_group(_group_timeout(job)):
        return _train_here(job)


def _group_timeout(job: Job) -> timedelta:
    """Longer than the run's own limits, which name the rank at fault. It alone bounds the wait for the first step."""
    return timedelta(seconds=min(max(1800, 2 * (job.settings.step_timeout + job.settings.rank_timeout)), 10**9))


def _train_here(job: Job) -> int:
    requeue_at_warning()
    from sennit.train.loop import train_rank

    return train_rank(job)
