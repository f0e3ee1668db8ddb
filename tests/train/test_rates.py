"""The trainer's schedules and optimizers."""

from pathlib import Path

import pytest
import torch
import transformers

import reference
from runs import assert_same_run, column, command, weights, write_inputs
from sennit.cli import main
from sennit.train.optimizer import learning_rate
from sennit.train.settings import Settings


@pytest.mark.parametrize(
    ("ours", "theirs", "details"),
    [
        ({"lr_schedule": "constant"}, "constant_with_warmup", {}),
        ({"lr_schedule": "linear"}, "linear", {}),
        ({}, "cosine", {}),
        ({"min_lr": 0.1}, "cosine_with_min_lr", {"min_lr": 0.1}),
        (
            {"lr_schedule": "wsd", "cooldown": 0.25, "min_lr": 0.1},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "decay_type": "linear", "min_lr_ratio": 0.1},
        ),
    ],
)
def test_after_the_warm_up_a_schedule_is_transformers_own(ours, theirs, details):
    settings, optimizer = (
        Settings("", "", out=Path(), lr=1.0, warmup=0.2, **ours),
        torch.optim.SGD([torch.ones(1)], 1.0),
    )
    (factor,) = transformers.get_scheduler(theirs, optimizer, 4, 20, details).lr_lambdas
    rates = [learning_rate(step, 20, settings) for step in range(1, 21)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *map(factor, range(4, 20))])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--min-lr", "0.1"], "not a share"),
        (["--cooldown", "0.5"], "--lr-schedule wsd"),
        (["--lr-schedule", "wsd", "--cooldown", "0.95"], "overlap"),
        (["--adam-beta2", "1"], "adam_beta2=1.0"),
    ],
)
def test_rates_that_make_no_sense_are_refused(flags, cause, tmp_path, capsys):
    assert main(command(tmp_path, tmp_path / "run", *flags)) == 2 and cause in capsys.readouterr().err


def test_betas_and_epsilon_reach_the_optimizer_and_are_part_of_a_run(tmp_path, capsys):
    inputs, last = write_inputs(tmp_path), set()
    for name, value in (("seed", "0"), ("adam-beta1", "0.5"), ("adam-beta2", "0.5"), ("adam-epsilon", "0.1")):
        assert main(command(inputs, tmp_path / name, "--steps", "3", f"--{name}", value)) == 0
        last.add(column(tmp_path / name, "loss")[-1])
    assert len(last) == 4
    assert main(command(inputs, tmp_path / "adam-beta1")) == 2 and "adam_beta1=0.5" in capsys.readouterr().err


def test_muon_trains_alike_on_one_rank_and_on_two_and_resumes(tmp_path):
    inputs = write_inputs(tmp_path)
    flags = ["--optimizer", "muon", "--balance", "global", "--lr-schedule", "constant", "--warmup", "0"]
    flags += ["--adam-epsilon", "1e-3"]
    assert main(command(inputs, one := tmp_path / "one", *flags)) == 0
    assert main(command(inputs, two := tmp_path / "two", *flags, "--nproc", "2", "--ep", "2")) == 0
    reference.assert_equal_tensors(weights(two / "model"), weights(one / "model"))
    assert column(one, "loss")[-1] < 0.95 * column(one, "loss")[0]
    for steps in ("3", "6"):
        assert main(command(inputs, tmp_path / "resumed", *flags, "--steps", steps)) == 0
    assert_same_run(tmp_path / "resumed", one)
