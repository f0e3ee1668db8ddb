"""The scripts in examples/, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def printed_losses(script, *flags, ranks=1, name="loss"):
    launcher = ["-m", "torch.distributed.run", *RENDEZVOUS, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, str(EXAMPLES / script), *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return [float(loss) for loss in re.findall(rf"{name} ([^\s,]+)", result.stdout)]


@pytest.mark.slow
def test_the_own_model_learns_the_same_alone_and_on_two_ranks():
    first, last = printed_losses("own_model.py", "--steps", "6")
    assert last < 0.9 * first
    assert printed_losses("own_model.py", "--steps", "6", "--ep", "2", ranks=2) == pytest.approx(
        [first, last], rel=1e-3
    )


def test_grpo_begins_to_learn():
    first, *_, last = printed_losses("grpo.py", "--rounds", "21", "--ep", "1", name="reward")
    assert last > 1.5 * first


@pytest.mark.slow
def test_grpo_raises_the_reward_on_two_ranks():
    first, *_, last = printed_losses("grpo.py", ranks=2, name="reward")
    print(f"The reward went from {first} to {last}.")
    assert first < 0.2 and last > 0.6
