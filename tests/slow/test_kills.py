"""Runs are killed 100 times, and each ends with the unbroken run's weights, bit for bit."""

import pytest

from runs import DROPOUT, command, kill_repeatedly, write_inputs
from sennit.cli import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "flags", "kills"), [(1, [], 50), (1, ["--save-in-background"], 25), (2, ["--ep", "2", "--zero", "3"], 25)]
)
def test_kills_change_nothing(tmp_path, ranks, flags, kills):
    inputs, unbroken = write_inputs(tmp_path), tmp_path / "unbroken"

    def arguments_for(out):
        return command(inputs, out, *DROPOUT, "--steps", "8", "--save-every", "1", "--nproc", str(ranks), *flags)

    assert main(arguments_for(unbroken)) == 0
    moments = kill_repeatedly(arguments_for, tmp_path, unbroken, ranks, kills, seed=ranks + len(flags))
    print(f"\nThe kills interrupted: {dict(moments)}")
    assert moments["a save"] >= kills / 5
