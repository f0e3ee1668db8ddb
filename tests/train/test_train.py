"""`sennit train` and `sennit demo`, as a user calls them."""

import math
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runs import column, command, contents, torchrun_line, write_inputs
from sennit.cli import main
from sennit.data.options import DataOptions
from sennit.options import Options
from sennit.train.demo import PROMPT, reference_text
from sennit.train.metrics import Metrics
from sennit.train.optimizer import learning_rate
from sennit.train.settings import Settings, TrainOptions

FLAGS = [
    f"--{field.name.replace('_', '-')}" for field in (*fields(Options), *fields(DataOptions), *fields(Settings)[2:])
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"))
    (folder / "no-tokenizer").mkdir()
    shutil.copy(folder / "model/config.json", folder / "no-tokenizer")
    (folder / "empty.txt").write_text("")
    return folder


@pytest.fixture(scope="module")
def finished_run(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(command(inputs, out)) == 0
    return out


def exported_loss(out):
    ids = AutoTokenizer.from_pretrained(out / "model")(reference_text()[:100], return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(out / "model")(ids, labels=ids).loss.item()


def torchrun(arguments):
    return subprocess.run([*torchrun_line(2), *arguments], capture_output=True, text=True, timeout=180)


def test_a_run_writes_metrics_and_a_model_that_transformers_loads(inputs, finished_run):
    assert column(finished_run, "step") == [1, 2, 3, 4, 5, 6]
    assert min(column(finished_run, "grad_norm") + column(finished_run, "tokens_per_second")) > 0
    assert exported_loss(finished_run) < 0.9 * column(finished_run, "loss")[0]


def test_metrics_carry_each_experts_tokens_the_dropped_share_and_the_z_loss(inputs, finished_run, tmp_path):
    assert main(command(inputs, tmp_path, "--balance", "layer", "--z-weight", "1e-3")) == 0
    counts = torch.tensor(column(tmp_path, "tokens_per_expert"))  # [steps, layers, experts]
    assert counts.shape == (6, 2, 8)
    assert counts.sum(dim=2).max() == 3 * 16 * 2
    # An untrained router's logits are near zero.
    assert column(tmp_path, "z_loss")[0] == pytest.approx(math.log(8) ** 2, rel=0.1)
    assert column(tmp_path, "dropped") == column(finished_run, "z_loss") == [0] * 6


@pytest.mark.parametrize(
    "layout",
    [
        "--nproc 2 --ep 2 --zero 3",
        "--nproc 2 --tp 2",
        "--nproc 4 --pp 2 --tp 2 --ep 2 --schedule gpipe --cut 1,1 --order tp,pp",
    ],
)
@pytest.mark.sweep(3)
def test_its_own_ranks_give_one_processs_losses_and_model(inputs, finished_run, tmp_path, layout):
    assert main(command(inputs, tmp_path, *layout.split())) == 0
    assert column(tmp_path, "loss") == pytest.approx(column(finished_run, "loss"), rel=1e-3)
    assert column(tmp_path, "tokens") == column(finished_run, "tokens")
    assert exported_loss(tmp_path) == pytest.approx(exported_loss(finished_run), rel=1e-3)


def test_the_seed_decides_dropout(inputs, finished_run, tmp_path):
    for run in (1, 2):
        torch.manual_seed(run)
        assert main(command(inputs, tmp_path / str(run), "--override", "attention_dropout=0.5")) == 0
    assert column(tmp_path / "1", "loss") == column(tmp_path / "2", "loss") != column(finished_run, "loss")


def test_a_mistake_under_torchrun_is_told_once(inputs, tmp_path):
    result = torchrun(command(inputs, tmp_path, "--ep", "3"))
    assert result.returncode != 0
    assert result.stderr.count("sennit: ep=3") == 1


def test_only_trainable_parameters_change_and_overrides_are_exported(inputs, finished_run, tmp_path):
    flags = ["--trainable", r"layers\.1\.mlp", "--override", "router_aux_loss_coef=0.5", "--clip", "none"]
    flags += ["--override", "rms_norm_eps=0.001"]
    assert main(command(inputs, tmp_path, *flags, model=finished_run / "model")) == 0
    before, after = (AutoModelForCausalLM.from_pretrained(out / "model") for out in (finished_run, tmp_path))
    changed = {name for name, weight in after.named_parameters() if not weight.equal(before.get_parameter(name))}
    assert changed == {name for name, _ in after.named_parameters() if "layers.1.mlp" in name}
    # One serves only training, and the other is part of the model.
    assert (after.config.router_aux_loss_coef, after.config.rms_norm_eps) == (0.01, 0.001)


def test_the_export_is_fp32_unless_another_type_is_asked_for(inputs, finished_run, tmp_path):
    assert main(command(inputs, tmp_path, "--export-dtype", "bf16")) == 0
    full, half = (AutoModelForCausalLM.from_pretrained(out / "model") for out in (finished_run, tmp_path))
    assert (full.dtype, half.dtype) == (torch.float32, torch.bfloat16)
    assert all(weight.bfloat16().equal(half.get_parameter(name)) for name, weight in full.named_parameters())


@pytest.mark.parametrize(
    ("flags", "paths", "message"),
    [
        (["--nproc", "2", "--ep", "3"], {}, "ep=3"),
        (["--nproc", "2", "--pp", "2", "--cut", "2,1"], {}, "Use one like [1, 1]"),
        (["--nproc", "3", "--pp", "3"], {}, "2 layers are too few"),
        (["--nproc", "3", "--tp", "3"], {}, "tp=3"),
        (["--nproc", "0"], {}, "nproc=0"),
        (["--zero", "4"], {}, "--zero"),
        (["--export-dtype", "int8"], {}, "--export-dtype"),
        (["--micro-batch", "0"], {}, "micro_batch=0"),
        (["--epochs", "2"], {}, "Give one"),
        (["--eval-every", "2"], {}, "--held-out"),
        (["--keep", "0"], {}, "keep=0"),
        (["--warmup", "100"], {}, "share of the steps"),
        (["--trainable", "("], {}, "not a regular expression"),
        (["--trainable", "nothing"], {}, "matches no parameter"),
        (["--trainable", "nothing", "--nproc", "2"], {}, "matches no parameter"),
        (["--override", "hidden_size"], {}, "KEY=VALUE"),
        (["--override", "hiden_size=8"], {}, "hiden_size"),
        (["--override", "vocab_size=64"], {}, "past the model's vocabulary of 64"),
        (["--override", "max_position_embeddings=8"], {}, "seq_len=16"),
        ([], {"model": "missing"}, "missing"),
        ([], {"model": "no-tokenizer"}, "tokenizer"),
        ([], {"data": "missing.txt"}, "no data file"),
        ([], {"data": "empty.txt"}, "is empty"),
    ],
)
def test_bad_input_gives_one_message_and_spares_the_old_run(inputs, finished_run, capsys, flags, paths, message):
    before = contents(finished_run)
    assert main(command(inputs, finished_run, "--overwrite", *flags, **paths)) != 0
    told = capsys.readouterr().err
    assert message in told
    assert told.count("sennit: ") == 1
    assert "Traceback" not in told
    assert contents(finished_run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nproc 8 --pp 3", "Use pp=1, 2, 4 or 8."),
        ("--nproc 4 --pp 2 --tp 4", "Use tp=1 or 2."),
        ("--tp 0", "tp=0"),
        ("--nproc 4 --pp 2 --order pp,tp", "must name each axis"),
        ("--cut 1,one", "'one' must be a whole number"),
        ("--schedule fast", "zero-bubble"),
    ],
)
def test_a_bad_layout_is_refused_before_ranks_start(inputs, tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.delattr("sennit.train.run.run_ranks")
    assert main(command(inputs, tmp_path, *flags.split())) == 2
    assert message in capsys.readouterr().err


def test_a_run_is_replaced_only_when_asked(inputs, finished_run, tmp_path, capsys):
    out = shutil.copytree(finished_run, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert main(command(inputs, out, "--overwrite", model=out / "model")) == 1
    assert "which this run reads" in capsys.readouterr().err
    assert main(command(inputs, out / "notes.txt")) == 1
    assert "not a writable folder" in capsys.readouterr().err
    assert contents(out) == before

    assert main(command(inputs, out, "--overwrite", "--seed", "1")) == 0
    assert len(column(out, "loss")) == 6
    assert column(out, "loss") != column(finished_run, "loss")
    assert (out / "notes.txt").read_text() == "mine"


def test_a_second_demo_gets_a_folder_of_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("runs/demo").mkdir(parents=True)
    Path("runs/demo/metrics.jsonl").write_text("earlier")
    assert main(["demo", "--steps", "2"]) == 0
    assert PROMPT in capsys.readouterr().out
    assert column(Path("runs/demo-2"), "step") == [1, 2]
    assert "after step 2" in Path("runs/demo-2/report.html").read_text()
    assert Path("runs/demo/metrics.jsonl").read_text() == "earlier"


def test_help_and_simple_mistakes_do_not_wait_for_torch(tmp_path):
    script = (
        "import sys; from sennit.cli import main; main(['train', '--help']);"
        "main(['train', 'model', 'missing.txt', '--out', 'run']); sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "missing.txt" in result.stderr
    assert [flag for flag in FLAGS if flag not in result.stdout] == []


def test_the_rate_rises_and_then_follows_a_cosine():
    settings = Settings("model", "data", out=Path("out"), warmup=0.4, lr=1.0)
    assert [learning_rate(step, 5, settings) for step in range(1, 6)] == pytest.approx([0.5, 1, 1, 0.75, 0.25])


def test_precision_follows_the_device_unless_it_is_given():
    assert TrainOptions().keywords("cuda")["precision"] == "bf16"
    assert TrainOptions().keywords("cpu")["precision"] == "fp32"
    assert TrainOptions(precision="fp32").keywords("cuda")["precision"] == "fp32"


def test_a_skipped_step_is_still_valid_json(tmp_path):
    Metrics(tmp_path / "metrics.jsonl", done=0).record({"step": 1, "grad_norm": math.inf, "skipped": True})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "grad_norm": null, "skipped": true}\n'
