"""Run folders that a release stored go on in another layout, as that release's own unbroken run did.

In `fixtures/run-db1f3cf`, `full` and `lora` are what commit db1f3cf left, in /tmp/run, when SIGTERM stopped
`sennit train model text.txt RECIPE --nproc 2 --ep 2` after step 3. Each has the unbroken run's metrics beside it.
"""

import shutil
from pathlib import Path

import pytest
import torch

from runs import column, weights
from sennit.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures/run-db1f3cf"
RECIPE = ["--steps", "6", "--batch", "4", "--seq-len", "16", "--lr", "1e-2", "--cache-dir", "cache"]
COMMAND = ["train", "model", "text.txt", *RECIPE]


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        ("full", [*COMMAND, "--out", "full"]),
        ("full", ["train", "--config", "full/options.toml", "--ep", "1", "--tp", "2"]),
        ("lora", [*COMMAND, "--out", "lora", "--lora-rank", "2"]),
        pytest.param(
            "lora", ["train", "--config", "lora/options.toml", "--ep", "1", "--zero", "3"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_of_db1f3cf_resumes(tmp_path, monkeypatch, run, arguments):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    options = tmp_path / run / "options.toml"
    options.write_text(options.read_text().replace("/tmp/run", str(tmp_path)))
    stored = (tmp_path / run / "metrics.jsonl").read_text()
    assert column(tmp_path / run, "step") == [1, 2, 3]

    assert main(arguments) == 0
    # A run that had started again would have written other timings.
    assert (tmp_path / run / "metrics.jsonl").read_text().startswith(stored)
    for name in ("step", "lr", "loss", "aux_loss", "grad_norm"):
        expected = column(FIXTURE / f"{run}-unbroken", name)
        assert len(expected) == 6 and column(tmp_path / run, name) == pytest.approx(expected, rel=2e-4), name
    assert list((tmp_path / run / "model").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ("plain-chats", "plain-chats.jsonl --epochs 3"),
        ("plain-chats", "plain-chats.jsonl"),
        ("plain-pairs", "plain-pairs.jsonl --objective dpo --lora-rank 2 --batch 2 --lr 1e-2 --steps 4"),
    ],
)
def test_a_run_of_87f6b22_resumes_with_its_own_defaults(tmp_path, monkeypatch, run, flags):
    """Each is that commit's `sennit train model FLAGS --save-every 2`, without what followed step 2."""
    shutil.copytree(fixture := FIXTURE.with_name("run-87f6b22"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "model", *flags.split(), "--out", run, "--cache-dir", "cache"]) == 0
    for name in ("step", "lr", "tokens", "loss", "grad_norm"):
        expected = column(fixture / f"{run}-unbroken", name)
        assert len(expected) > 3 and column(tmp_path / run, name) == pytest.approx(expected, rel=2e-4), name
    assert {each.dtype for each in weights(tmp_path / run / "model").values()} == {torch.float32}
    state = torch.load(max(Path(run, "checkpoints").glob("*/state.pt")))
    assert not {"lenient", "rules"} & state["extra"]["trainer"]["identity"].keys()


@pytest.mark.parametrize(
    ("release", "run", "arguments"),
    [
        ("db1f3cf", "chats", "chat-model chats.jsonl --batch 2 --seq-len 64 --no-packing"),
        ("87f6b22", "chats", "model chats.jsonl"),
        ("87f6b22", "pairs", "model pairs.jsonl --objective dpo --lora-rank 2"),
    ],
)
def test_a_run_whose_tokens_have_been_corrected_goes_on_only_if_asked(
    tmp_path, monkeypatch, capsys, release, run, arguments
):
    """The chats have answers that are marked as not to be learned, and the pairs repeat their prompts."""
    shutil.copytree(FIXTURE.with_name(f"run-{release}"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command = ["train", *arguments.split(), "--out", run, "--steps", "4", "--cache-dir", "cache"]
    if release == "db1f3cf":
        assert main(command) == 1 and "has the weight 0.5" in capsys.readouterr().err
        Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace('"weight": 0.5', '"weight": 1'))
    stored = Path(run, "metrics.jsonl").read_text()
    assert main(command) == 2
    error = " ".join(capsys.readouterr().err.split())
    assert "had other data" in error and "--allow-changes" in error
    assert Path(run, "metrics.jsonl").read_text() == stored

    assert main([*command, "--allow-changes"]) == 0
    assert "Resuming after step 2." in capsys.readouterr().out and column(tmp_path / run, "step") == [1, 2, 3, 4]
