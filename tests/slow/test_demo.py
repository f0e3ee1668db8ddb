"""The demo at its full length."""

import json

import pytest

from sennit.cli import main

pytestmark = pytest.mark.slow


def test_the_demo_halves_its_loss(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
