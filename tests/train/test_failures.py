"""Kills, stopped ranks, a full disk and damage: the user is told, and the run goes on from its checkpoint."""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from harness import on_ranks
from runs import (
    DROPOUT,
    assert_same_run,
    column,
    command,
    kill_repeatedly,
    steps_done,
    torchrun_line,
    wait_for,
    write_inputs,
)
from sennit.cli import app, main
from sennit.core.heartbeat import Heartbeat
from sennit.errors import RankError, StorageError
from sennit.train.folder import RunFolder
from sennit.train.progress import RunProgress

RECIPE = [*DROPOUT, "--save-every", "2"]
ENDLESS = ["--steps", "100000"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def unbroken(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main(command(inputs, out, *RECIPE)) == 0
    return out


def test_a_few_kills_change_nothing(inputs, unbroken, tmp_path):
    moments = kill_repeatedly(lambda out: command(inputs, out, *RECIPE), tmp_path, unbroken, ranks=1, kills=4, seed=0)
    assert moments.total() == 4


@pytest.mark.parametrize(
    ("target", "number", "status", "message"),
    [
        ("rank", signal.SIGKILL, 1, "sennit: Rank 1 was killed by SIGKILL"),
        ("rank", signal.SIGSTOP, 1, "sennit: Rank 1 has given no sign of life for 3 seconds"),
        ("rank", signal.SIGTERM, 143, ""),
        ("launcher", signal.SIGTERM, 143, ""),
    ],
    ids=["killed", "stopped", "one rank told to stop", "launcher told to stop"],
)
@pytest.mark.sweep(3)
def test_a_signal_ends_every_rank(inputs, tmp_path, capsys, target, number, status, message):
    def disturb():
        wait_for(lambda: steps_done(tmp_path) >= 2)
        last_started = max(multiprocessing.active_children(), key=lambda child: int(child.name.rpartition("-")[2]))
        os.kill(last_started.pid if target == "rank" else os.getpid(), number)

    threading.Thread(target=disturb, daemon=True).start()
    assert main(command(inputs, tmp_path, *ENDLESS, "--nproc", "2", "--ep", "2", "--rank-timeout", "3")) == status
    assert message in capsys.readouterr().err
    assert not multiprocessing.active_children()
    saved = [path.name for path in tmp_path.glob("checkpoints/*")]
    assert saved == ([f"000001-step-{steps_done(tmp_path)}"] if status == 143 else [])


def get_stuck_on_rank_one():
    heartbeat = Heartbeat(rank_timeout=30, step_timeout=1)
    with heartbeat.beating():
        heartbeat.progress()
        if dist.get_rank() == 1:
            time.sleep(100)
        dist.all_reduce(torch.zeros(1))


def test_a_rank_that_lives_but_is_stuck_is_named_with_its_place():
    with pytest.raises(RankError, match=r"no progress for 1 seconds \(--step-timeout\). Rank 1: in get_stuck_on"):
        on_ranks(get_stuck_on_rank_one, 3)


@pytest.mark.slow
def test_torchrun_restarts_after_a_death_and_saves_on_sigterm(inputs, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = command(inputs, out, *ENDLESS, "--save-every", "2")
    line = [*torchrun_line(2, "--max-restarts=1"), *arguments, "--ep", "2", "--rank-timeout", "5"]
    with log.open("w") as file, subprocess.Popen(line, stdout=file, stderr=file) as launcher:
        try:
            wait_for(lambda: steps_done(out) >= 3 or launcher.poll() is not None)
            next(each for each in psutil.Process(launcher.pid).children() if each.environ()["RANK"] == "1").kill()
            wait_for(lambda: "Resuming after step" in log.read_text() or launcher.poll() is not None)
            reached = steps_done(out)
            wait_for(lambda: steps_done(out) > reached or launcher.poll() is not None)
        finally:
            launcher.terminate()
    told, reached = log.read_text(), steps_done(out)
    assert told.count("sennit: Rank 1 died") == 1, told
    assert told.count(f"Stopped and saved at step {reached}.") == 1, told

    # On fewer ranks, it goes on as one process would have.
    for folder in (out, tmp_path / "alone"):
        assert on_ranks(run_until, 1, command(inputs, folder, *ENDLESS), reached + 2) == [143]
    assert column(out, "step") == list(range(1, reached + 3))
    assert column(out, "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-4)


def run_until(arguments, last):
    RunProgress.show = lambda _, step, *rest: step == last and signal.raise_signal(signal.SIGTERM)
    return main(arguments)


def run_with_little_room(arguments, after_step):
    """A limit on the size of files fails a write as a full disk does, and needs no right to mount one."""

    def fill_disk(_, step, *rest):
        if step > after_step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    RunProgress.show = fill_disk
    command, bound, _ = app.parse_args(arguments)
    command(*bound.args, **bound.kwargs)


@pytest.mark.parametrize("flags", [[], ["--save-in-background"]])
def test_a_full_disk_leaves_the_older_checkpoint(inputs, unbroken, tmp_path, flags):
    assert on_ranks(run_until, 1, command(inputs, tmp_path, *RECIPE), 2) == [143]
    arguments = command(inputs, tmp_path, *RECIPE, "--keep", "1", *flags)
    with pytest.raises(StorageError, match="Earlier checkpoints are untouched.*resumes"):
        on_ranks(run_with_little_room, 1, arguments, 2)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["000001-step-2"]
    assert main(arguments) == 0
    assert_same_run(tmp_path, unbroken)


def test_a_truncated_checkpoint_gives_way_to_the_older_one(inputs, unbroken, tmp_path, capsys, caplog):
    out = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    os.truncate(next(out.glob("checkpoints/*-step-6/*.distcp")), 1000)
    assert main(command(inputs, out, *RECIPE)) == 0
    assert caplog.text.count("step-6 is damaged") == 1
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_run(out, unbroken)


def test_two_runs_cannot_write_to_one_folder(inputs, tmp_path, capsys):
    with RunFolder(tmp_path).locked():
        assert main(command(inputs, tmp_path, "--overwrite", "--nproc", "2")) == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert not RunFolder(tmp_path).entries()
