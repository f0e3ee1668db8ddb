"""How ranks and their process groups are started."""

import os
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import reference
import sennit
from families import ragged_batch, tiny_model
from runs import command, write_inputs
from sennit.cli import main
from sennit.core.launch import run_ranks
from sennit.core.world import World


def test_with_gpus_ranks_are_not_forked_from_a_server_that_may_have_touched_cuda():
    assert run_ranks(os.getppid, 1, timeout=120) != [os.getpid()]
    with mock.patch("torch.cuda.is_available", return_value=True):
        assert run_ranks(os.getppid, 1, timeout=120, on_cpu=True) == [os.getpid()]


def timeouts_of_all_groups(folder):
    control = World.join().control.handle
    model = tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model), ep=2, pp=2)
    engine.step(ragged_batch(2, 5))
    engine.save(folder, background=True)
    engine.wait_for_save()
    assert engine.rank_state.world.control.handle is control
    return [group._get_backend(torch.device("cpu")).options._timeout for group in dist.distributed_c10d._world.pg_map]


def test_every_group_has_the_users_timeout_and_the_control_group_is_made_once(tmp_path):
    for timeouts in run_ranks(timeouts_of_all_groups, 4, tmp_path, timeout=120, group_timeout=timedelta(hours=3)):
        assert len(timeouts) > 4 and set(timeouts) == {timedelta(hours=3)}


def test_no_collective_gives_up_before_the_step_timeout(tmp_path):
    with mock.patch("sennit.train.run.run_ranks", return_value=[0]) as start:
        main(command(write_inputs(tmp_path), tmp_path / "out", "--nproc", "2", "--step-timeout", "7200"))
    assert start.call_args.kwargs["group_timeout"] > timedelta(seconds=7200)
