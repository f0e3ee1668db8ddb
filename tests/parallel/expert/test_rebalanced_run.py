"""`sennit train --rebalance-every`, and the layouts that take too long for the quick tests."""

from functools import partial

import pytest
import torch
from test_rebalance import FIVE, MIXTRAL, assert_equal_to_one_process, save_and_resume, skewed, step_with_and_without

from families import BALANCED, tiny_model
from harness import on_ranks
from runs import column, command, write_inputs
from sennit.cli import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("make_model", "ranks", "options"),
    [
        (partial(MIXTRAL, num_local_experts=7), 3, {"ep": 3, "recompute": True}),
        (partial(skewed, FIVE, "experts.down_proj"), 4, {"ep": 2, "tp": 2, "zero": 1}),
        # The first stage has no MoE layer.
        (partial(tiny_model, "deepseek_v3", num_hidden_layers=3), 6, {"ep": 2, "tp": 2, "pp": 3}),
        (partial(MIXTRAL, **BALANCED), 8, {"ep": 2, "pp": 2, "schedule": "zero-bubble", "order": ["dp", "pp"]}),
    ],
)
def test_equal_to_one_process(make_model, ranks, options):
    assert_equal_to_one_process(make_model, ranks, options)


def test_a_move_between_shards_keeps_every_bit():
    on_ranks(step_with_and_without, 6, {"precision": "bf16", "zero": 1})


def test_a_pipeline_resumes_exactly_and_loads_elsewhere(tmp_path):
    others = {"ep": 2, "zero": 3, "rebalance_every": 1}, {"ep": 2}
    on_ranks(save_and_resume, 4, tmp_path, {"ep": 2, "pp": 2}, *others)


def test_the_flag_does_not_change_the_run(tmp_path):
    inputs, still, moving = write_inputs(tmp_path), tmp_path / "still", tmp_path / "moving"
    assert main(command(inputs, still, "--nproc", "2", "--ep", "2")) == 0
    assert main(command(inputs, moving, "--nproc", "2", "--ep", "2", "--rebalance-every", "2")) == 0
    assert column(moving, "loss") == pytest.approx(column(still, "loss"), rel=2e-4)
    (checkpoint,) = (moving / "checkpoints").glob("*step-6")
    placements = torch.load(checkpoint / "state.pt")["placement"]["held"]
    assert any(held != [[0, 1, 2, 3], [4, 5, 6, 7]] for held in placements)
