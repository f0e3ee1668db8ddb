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


def test_a_run_of_db1f3cf_keeps_its_place_when_its_labels_have_been_corrected(tmp_path, monkeypatch, caplog, capsys):
    """`chats` has an answer of weight 0, a weight that is now refused, and a tool call that its template leaves out."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command = ["train", "chat-model", "chats.jsonl", "--out", "chats", "--batch", "2", "--seq-len", "64"]
    command += ["--no-packing", "--cache-dir", "cache"]
    shutil.copy("chats.jsonl", "other.jsonl")
    assert main([word.replace("chats.", "other.") for word in command]) == 2
    assert "had other data" in capsys.readouterr().err

    for steps, is_warned in (("3", True), ("4", False)):
        caplog.clear()
        assert main([*command, "--steps", steps]) == 0
        assert ("have been corrected since" in caplog.text) == is_warned
    out = capsys.readouterr().out
    assert "Resuming after step 2." in out and "neither 0 nor 1" in out and "Rows whose tool calls the chat" in out
    state = torch.load(max(Path("chats/checkpoints").glob("*-step-4/state.pt")))
    assert state["extra"]["trainer"]["place"] == 8 and column(tmp_path / "chats", "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ("chats", "chats.jsonl --epochs 3"),
        ("chats", "chats.jsonl"),
        ("pairs", "pairs.jsonl --objective dpo --lora-rank 2 --batch 2 --lr 1e-2 --steps 4"),
    ],
)
def test_a_run_of_87f6b22_resumes_with_its_own_defaults_and_rules(tmp_path, monkeypatch, run, flags):
    """Each is that commit's `sennit train model FLAGS --save-every 2`, without what followed step 2.

    The chats have a control token's name, a bad row and a cut one. The pairs repeat their prompts.
    """
    shutil.copytree(fixture := FIXTURE.with_name("run-87f6b22"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "model", *flags.split(), "--out", run, "--cache-dir", "cache"]) == 0
    for name in ("step", "lr", "tokens", "loss", "grad_norm"):
        expected = column(fixture / f"{run}-unbroken", name)
        assert len(expected) > 3 and column(tmp_path / run, name) == pytest.approx(expected, rel=2e-4), name
    assert {each.dtype for each in weights(tmp_path / run / "model").values()} == {torch.float32}
