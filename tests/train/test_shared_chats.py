"""`train` keeps the documents of a chat in one pass, and says what sharing their prefixes saves."""

import pytest

from data_cases import write
from runs import column
from sennit.cli import main
from sennit.train.demo import write_untrained_model
from template_cases import said, tokenizer_for


@pytest.fixture
def inputs(tmp_path):
    tokenizer = tokenizer_for("qwen3")
    write_untrained_model(tmp_path / "model", hidden_size=32, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(tmp_path / "model")
    chats = [[], [], []]
    for number, messages in enumerate(chats):
        for turn in range(5):
            messages.append(said("user", f"Which knot is number {number}, {turn}?"))
            messages.append(said("assistant", f"Reef {turn}.", reasoning_content="Think."))
    write(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    return [str(tmp_path / "model"), str(tmp_path / "chats.jsonl"), f"--cache-dir={tmp_path}/cache", "--seq-len=700"]


def test_a_chat_is_one_sequence_and_its_losses_do_not_follow_the_option(inputs, tmp_path, capsys):
    assert main(["data", *inputs]) == 0
    shown = capsys.readouterr().out
    assert "3 sequences" in shown and "computed once, which saves" in shown

    line = ["train", *inputs, "--from-scratch", "--steps=2", "--batch=3", "--lr=1e-2"]
    assert main([*line, f"--out={tmp_path}/shared", "--nproc=2", "--micro-batch=1"]) == 0
    assert main([*line, f"--out={tmp_path}/apart", "--no-share-prefixes"]) == 0
    assert "for each row, because of --no-share-prefixes" in capsys.readouterr().out
    assert column(tmp_path / "shared", "loss") == pytest.approx(column(tmp_path / "apart", "loss"), rel=1e-5)
    saved = column(tmp_path / "shared", "shared")[0]
    assert saved > 0.4 and f"saves {saved:.0%}" in shown


def test_the_summary_says_why_rows_run_apart(inputs, tmp_path, capsys):
    line = ["train", *inputs, "--from-scratch", "--steps=1", f"--out={tmp_path}/run"]
    assert main([*line, "--override", "attention_dropout=0.1"]) == 0
    assert "draws random numbers, with attention_dropout=0.1" in capsys.readouterr().out
