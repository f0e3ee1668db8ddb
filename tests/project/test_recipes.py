"""Each recipe fits the GPUs that it names, by the plan, and runs in its own layout on a shrunk model."""

import json
import math
import tomllib
from functools import partial
from pathlib import Path

import pytest

from pruning_cases import load_stock, prune_line, write_data, write_model
from releases import release_config
from runs import column
from sennit import open_model
from sennit.cli import app, main
from sennit.data.options import DataOptions
from sennit.files.quantization.config import format_of
from sennit.model.building.from_config import stored_dtype
from sennit.model.quantizing import format_like
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.search import estimate
from sennit.plan.workload import USABLE, Speeds, Workload, parse_bytes
from sennit.train.model import with_trainable_weights
from sennit.train.settings import Job
from shipped import write_release

HEALING = Path(__file__).parents[2] / "examples/recipes/granite-1b-heal.toml"
RECIPES = sorted(set(HEALING.parent.glob("*.toml")) - {HEALING}, key=lambda path: path.stem[::-1])
SHRUNK = {"qwen3-30b": "Qwen3-MoE", "qwen3.5-35b": "Qwen3.5-MoE", "gpt-oss-20b": "gpt-oss"}
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)


def test_there_is_a_recipe_of_each_kind_for_each_model():
    assert {path.stem for path in RECIPES} == {
        f"{m}-{kind}" for m in SHRUNK for kind in ("qlora", "full", "long", "dpo")
    }
    assert len({tomllib.loads(path.read_text())["out"] for path in RECIPES}) == len(RECIPES)


@each_recipe
@pytest.mark.sweep(12)
def test_it_fits_what_it_names(recipe):
    given = app.parse_args(["train", "--config", str(recipe), "--data", "chats.jsonl"])[1].arguments
    job = Job(given["settings"], given["options"], given.get("data_options", DataOptions()))
    settings, options = job.settings, Options(**job.options.keywords("cuda"))
    config = release_config(settings.model)
    quant_format, memory = format_of(config.to_dict(), settings.model), parse_bytes(settings.memory)
    model = with_trainable_weights(open_model(config), settings, train_vision=False)
    rows = settings.batch * options.rows_together
    task = Workload(settings.nproc, 8, memory, rows, settings.seq_len, "cuda", Speeds.usual("cuda", "bf16"))
    anatomy = Anatomy(
        model, task, options, stored_dtype(config), quant_format and partial(format_like, quant_format.like)
    )
    peak = sum(estimate(anatomy, task, options, settings.optimizer or "adamw").memory)
    print(f"{recipe.stem}: {peak / 2**30:.1f} GiB of {settings.memory}")
    assert memory / 4 < peak <= USABLE * memory


@each_recipe
@pytest.mark.sweep(12)
def test_it_runs_on_a_shrunk_model(recipe, tmp_path):
    write_release(SHRUNK[recipe.stem.rpartition("-")[0]], model := tmp_path / "model")
    answers = {"chosen": "Reef.", "rejected": "Granny."} if "dpo" in recipe.stem else {"completion": "Reef."}
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Knot?", **answers}))
    line = ["train", "--config", recipe, "--model", model, "--data", data, "--out", tmp_path / "run"]
    line += ["--cache-dir", tmp_path / "cache", "--steps", 3, "--batch", 2, "--seq-len", 32]
    assert main([*map(str, line), "--lr", "3e-3", "--warmup", "0", "--precision", "bf16"]) == 0
    first, *_, last = column(tmp_path / "run", "loss")
    assert math.isfinite(first) and last < first


@pytest.mark.slow
def test_healing_brings_a_pruned_model_back_towards_the_original(tmp_path):
    whole, pruned, run = write_model("granitemoe", tmp_path / "whole"), tmp_path / "pruned", tmp_path / "run"
    assert main(prune_line(whole, write_data(tmp_path), "--keep", 4, "--sizes", 4, "--out", pruned)) == 0
    line = ["train", "--config", HEALING, "--model", pruned, "--teacher", whole, "--data", tmp_path / "scored.jsonl"]
    line += ["--out", run, "--cache-dir", tmp_path / "cache", "--rendered", "--steps", 20, "--batch", 4]
    assert main([*map(str, line), "--eval-data", str(tmp_path / "held_out.jsonl")]) == 0
    before, after = column(run, "held_out_loss")  # The divergence from the original.
    assert after < 0.9 * before
    assert load_stock(run / "model").config.num_local_experts == 4
