"""`sennit train` and `sennit verify`, with a GPU's defaults."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from gpu_ranks import GPUS, RANKS, REHEARSING, TIMEOUT, on_gpus

from families import tiny_config


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


pytestmark = pytest.mark.gpu
COMMAND_PACKAGES = ("cyclopts", "rich")
TRAINING_PACKAGES = (*COMMAND_PACKAGES, "datasets", "pyarrow")
NPROC = str(GPUS or 2)


def sennit_command(*arguments):
    done = subprocess.run([sys.executable, "-m", "sennit", *arguments], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def training(folder, *flags):
    from runs import command, write_inputs

    return command(write_inputs(folder), folder / "run", "--steps", "20", "--batch", "8", *flags)


def assert_learned(out):
    from runs import column, weights

    losses = column(out, "loss")
    assert len(losses) == 20 and losses[-1] < losses[0] - 1
    assert weights(out / "model") and any((out / "checkpoints").iterdir())


@needs(*TRAINING_PACKAGES)
def test_train_on_ranks_that_are_running(tmp_path):
    from sennit.cli import main

    assert on_gpus(main, training(tmp_path, "--ep", str(RANKS), "--micro-batch", "1")) == [0] * RANKS
    assert_learned(tmp_path / "run")


@needs(*TRAINING_PACKAGES)
def test_train_on_ranks_of_its_own(tmp_path):
    sennit_command(*training(tmp_path, "--nproc", NPROC, "--ep", NPROC))
    assert_learned(tmp_path / "run")


@needs(*COMMAND_PACKAGES)
def test_verify(tmp_path):
    tiny_config("qwen3_moe").save_pretrained(tmp_path)
    result = json.loads(sennit_command("verify", str(tmp_path), "--nproc", NPROC, "--ep", NPROC, "--json"))
    assert [check[:4] for check in result["checks"]] == (["fp32"] if REHEARSING else ["fp32", "bf16"])
    assert all(("the CPU" in check) == REHEARSING for check in result["checks"])
