"""Saving by time and at Slurm's warning, and what a run checks before its first step."""

import io
import os
import signal
import time
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch.distributed as dist

from harness import on_ranks
from runs import assert_same_run, column, command, write_inputs
from sennit import Engine
from sennit.cli import main
from sennit.core import storage
from sennit.core.heartbeat import Heartbeat
from sennit.files.checkpoint import folder as checkpoints
from sennit.train import save_clock, start_checks


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def saved_steps(out):
    return sorted(int(path.name.rpartition("-")[2]) for path in out.glob("checkpoints/*-step-*"))


def test_by_default_a_run_saves_before_half_an_hour_is_at_stake(inputs, tmp_path):
    """Each step takes eight minutes."""
    clock, step = mock.Mock(), Engine.step
    clock.monotonic.return_value = 0

    def slow(engine, *args, **keywords):
        clock.monotonic.return_value += 8 * 60
        return step(engine, *args, **keywords)

    with mock.patch.object(save_clock, "time", clock), mock.patch.object(Engine, "step", slow):
        assert main(command(inputs, tmp_path, "--steps", "7", "--keep", "9")) == 0
    assert saved_steps(tmp_path) == [3, 6, 7]


def _warned_at_step_three(arguments):
    step = Engine.step

    def warned(engine, *args, **keywords):
        if engine.steps == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return step(engine, *args, **keywords)

    os.environ.pop("SLURM_JOB_ID", None)
    with mock.patch.object(Engine, "step", warned):
        return main(arguments)


def test_the_warning_signal_loses_no_step(inputs, tmp_path):
    line, unbroken = (command(inputs, tmp_path / out, "--ep", "2") for out in ("run", "unbroken"))
    assert on_ranks(_warned_at_step_three, 2, line) == [128 + signal.SIGUSR1] * 2
    assert saved_steps(tmp_path / "run") == [3]
    assert on_ranks(main, 2, line) == on_ranks(main, 2, unbroken) == [0, 0]
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def _on_a_disk_of_its_own(arguments, folder):
    start_checks.SECONDS_TO_APPEAR = 0.1
    (own := folder / str(dist.get_rank())).mkdir()
    os.chdir(own)
    with redirect_stderr(io.StringIO()) as said:
        return main(arguments), said.getvalue()


def test_a_folder_that_is_not_shared_is_refused_before_the_first_step(inputs, tmp_path):
    (first, said), (second, _) = on_ranks(_on_a_disk_of_its_own, 2, command(inputs, "run"), tmp_path)
    assert first == second == 1 and "Rank 1 does not see what rank 0 writes" in said
    assert not list(tmp_path.rglob("metrics.jsonl"))


def test_the_room_that_is_asked_for_is_what_the_run_takes(inputs, tmp_path, capsys):
    assert main(command(inputs, tmp_path / "first", "--save-every", "3")) == 0
    taken = sum(map(storage.size_of, storage.files_under(tmp_path / "first")))
    for share, status in ((0.5, 1), (1, 0)):
        with mock.patch.object(storage, "free_bytes", return_value=int(share * taken)):
            assert main(command(inputs, tmp_path / "run", "--save-every", "3")) == status
        assert (tmp_path / "run/metrics.jsonl").exists() == (status == 0)
    assert "Make room" in capsys.readouterr().err and column(tmp_path / "run", "step")[-1] == 6


def _one_rank_imports_slowly():
    time.sleep(2 * dist.get_rank())
    with Heartbeat(rank_timeout=1, step_timeout=60).beating():
        dist.barrier()
    return "alive"


def test_a_rank_that_imports_slowly_is_not_dead():
    assert on_ranks(_one_rank_imports_slowly, 2) == ["alive"] * 2


def test_a_requeued_job_never_erases_its_own_run(inputs, tmp_path, monkeypatch, capsys):
    line = command(inputs, tmp_path, "--steps", "2", "--overwrite")
    assert main(line) == 0 and "resume it without --overwrite" in capsys.readouterr().out
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert main(line) == 2 and "Slurm has requeued this job" in capsys.readouterr().err
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}


def test_a_resume_checks_its_checkpoint_once(inputs, tmp_path):
    assert main(command(inputs, tmp_path, "--steps", "1")) == 0
    with mock.patch.object(checkpoints, "find_damage", side_effect=checkpoints.find_damage) as checked:
        assert main(command(inputs, tmp_path, "--steps", "2")) == 0
    assert checked.call_count == 1
