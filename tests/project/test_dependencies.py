"""What Sennit needs to have installed, and what it does not."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import reference
import sennit
from families import ragged_batch, tiny_config, tiny_model
from harness import on_ranks

CHECKOUT = Path(__file__).resolve().parents[2]
MISSING = ["cyclopts", "datasets", "hypothesis", "matplotlib", "pandas", "peft", "pyarrow", "rich", "tensorboard"]


def test_the_oldest_tested_versions_are_the_oldest_declared():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = "\n".join([*project["dependencies"], *extras["lora"], *extras["tensorboard"]])
    tested = (CHECKOUT / "requirements-oldest.txt").read_text()
    floors = {name: version.removesuffix(".0") for name, version in re.findall(r"(.+)==(.+)\.\*", tested)}
    assert dict(re.findall(r"(.+)>=([\d.]+)", declared)) == floors


def test_the_library_works_without_the_command_lines_and_the_datas_packages(tmp_path):
    # Python runs this file first in every process, so the ranks lack the packages too.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({MISSING}))")
    path = os.pathsep.join(
        [str(tmp_path), str(CHECKOUT), str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    script = f"import conftest, test_dependencies; test_dependencies.use_the_library({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, check=True, timeout=300)
    assert (tmp_path / "out/model.safetensors.index.json").exists()


def use_the_library(folder):
    tiny_model("mixtral").save_pretrained(f"{folder}/in")
    assert on_ranks(train_save_load_and_export, 2, folder) == [1, 1]
    assert sennit.verify(tiny_config("mixtral"), nproc=2, ep=2)


def train_save_load_and_export(folder):
    assert not any(sys.modules[name] for name in MISSING)
    model = sennit.open_model(f"{folder}/in")
    engine = sennit.parallelize(model, reference.sgd(model), ep=2)
    engine.step(ragged_batch(2, 5))
    engine.save(f"{folder}/checkpoints")
    engine.step(ragged_batch(2, 5))
    engine.load(f"{folder}/checkpoints")
    engine.export(f"{folder}/out")
    return engine.steps
