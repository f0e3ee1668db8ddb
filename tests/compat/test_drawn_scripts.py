"""Drawn scripts do the same under the stock trainer in one process and under ours on two ranks, or are refused."""

import pytest

from harness import on_ranks
from trainer_scripts import RANKS, assert_same, draw, run_ours, write_model

TOGETHER = 10
"""So many scripts share one start of the ranks."""


@pytest.mark.parametrize("first", range(0, 200, TOGETHER))
@pytest.mark.sweep(20)
def test_no_silent_difference(first, tmp_path, subtests):
    scripts = [draw(seed) for seed in range(first, first + TOGETHER)]
    for number, script in enumerate(scripts):
        write_model(script, tmp_path / f"{number}/model")
    outcomes = on_ranks(run_ours, RANKS, scripts, tmp_path, timeout=600)
    for number, (script, *by_rank) in enumerate(zip(scripts, *outcomes, strict=True)):
        with subtests.test(seed=first + number):
            print(script)
            assert_same(script, tmp_path / str(number), by_rank)
