"""The launcher: results and errors come back, and no rank is left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from sennit.core.launch import run_ranks
from sennit.errors import DataError, RankError


def add_rank_and_sum(tensor):
    dist.all_reduce(tensor.add_(dist.get_rank()))
    return tensor, [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GREETING")]


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exits":
            os._exit(0)
        raise {"mistake": DataError, "bug": KeyError}[how]("row 7 is empty")
    dist.all_reduce(torch.zeros(1))


def hang_on_rank_one(pid_file):
    if dist.get_rank() == 1:
        pid_file.write_text(str(os.getpid()))
        time.sleep(120)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def becomes_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_each_rank_has_its_own_arguments_and_the_current_environment(monkeypatch):
    tensor = torch.ones(2)
    for greeting in ("hello", "again"):
        monkeypatch.setenv("GREETING", greeting)
        results = run_ranks(add_rank_and_sum, 3, tensor, timeout=60)
        assert [total.tolist() for total, _ in results] == [[6, 6]] * 3
        assert [names for _, names in results] == [[rank, rank, "3", greeting] for rank in "012"]
    assert tensor.tolist() == [1, 1]
    assert not tensor.is_shared()


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("mistake", DataError, "^row 7 is empty$"),
        ("bug", RankError, "(?s)^Rank 1 failed.*in fail_on_rank_one.*KeyError"),
        ("killed", RankError, "^Rank 1 was killed by SIGKILL"),
        ("exits", RankError, "^Rank 1 exited with status 0"),
    ],
)
def test_the_cause_is_raised_rather_than_the_other_ranks_errors(how, error, message):
    with pytest.raises(error, match=message):
        run_ranks(fail_on_rank_one, 2, how, timeout=60)


def test_a_rank_that_hangs_is_named_and_ended(tmp_path):
    with pytest.raises(RankError, match="^Rank 1 did not finish within 4 seconds"):
        run_ranks(hang_on_rank_one, 2, tmp_path / "pid", timeout=4)
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_ranks_end_when_the_parent_is_killed(tmp_path):
    pid_file = tmp_path / "pid"
    script = f"import test_launch as t; t.run_ranks(t.hang_on_rank_one, 2, t.Path({str(pid_file)!r}))"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment) as parent:
        try:
            assert becomes_true(lambda: pid_file.exists() and pid_file.read_text(), seconds=90)
            descendants = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.kill()
    assert int(pid_file.read_text()) in descendants
    assert becomes_true(lambda: not any(map(is_running, descendants)), seconds=20)
