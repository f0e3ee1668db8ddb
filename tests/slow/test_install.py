"""Installs the package in a new environment outside the checkout, and runs the demo there."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder / "dist", CHECKOUT], check=True)
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_demo_halves_its_loss_within_two_minutes(source, scripts, tmp_path):
    subprocess.run([scripts / "pip", "uninstall", "--quiet", "--yes", "sennit"], check=True)
    # As constraints, the pins choose versions but add no package: the declared dependencies must be enough.
    install = [scripts / "pip", "install", "--quiet", "--constraint", CHECKOUT / "requirements.txt"]
    subprocess.run([*install, source(tmp_path)], check=True)

    started = time.monotonic()
    demo = subprocess.run([scripts / "sennit", "demo"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    seconds = time.monotonic() - started
    assert demo.returncode == 0, demo.stderr
    losses = [json.loads(line)["loss"] for line in (tmp_path / "runs/demo/metrics.jsonl").read_text().splitlines()]
    print(f"The demo took {seconds:.0f} s, and its loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    assert "A sample from the exported model" in demo.stdout
    assert losses[-1] < losses[0] / 2
    assert seconds < 120
