"""Installs the package in a new environment outside the checkout, and runs the demo there."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]
STEPS = 10


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder / "dist", CHECKOUT], check=True)
    (built,) = (folder / "dist").glob("*.whl")
    return built


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


def install(source, environment):
    """Makes an environment that has its own Sennit, and borrows this one's other packages: torch takes gigabytes."""
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_demo_learns(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    environment = tmp_path / "environment"
    install(source(tmp_path), environment)

    def run(program, *arguments):
        command = [environment / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout

    assert run("python", "-c", "import sennit; print(sennit.__file__)").startswith(str(environment))
    assert "A sample from the exported model" in run("sennit", "demo", "--steps", str(STEPS))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "runs/demo/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == STEPS
    assert losses[-1] < 0.8 * losses[0]
