"""DPO with LoRA on a real MoE model."""

import shutil
from pathlib import Path

import pytest

from runs import column
from sennit.cli import main

PAIRS = Path(__file__).resolve().parents[2] / "examples/handbook_pairs.jsonl"


@pytest.mark.slow
def test_held_out_accuracy_rises(tmp_path):
    recipe = (
        "--objective dpo --held-out 8 --steps 6 --batch 2 --lora-rank 8 --lr 2e-4 --precision bf16 --nproc 2 --ep 2"
    )
    model, out = "ibm-granite/granite-3.1-1b-a400m-instruct", tmp_path / "run"
    assert main(["train", model, str(PAIRS), "--out", str(out), *recipe.split()]) == 0
    (before, after), (_, margin) = (column(out, f"held_out_{name}") for name in ("accuracy", "margin"))
    shutil.rmtree(out)
    # Before training every margin is 0, so chance is the fairer start.
    assert after > max(before, 0.75) and margin > 0.1
