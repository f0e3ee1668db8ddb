"""`sennit data`, and the data's flags in `sennit train`."""

import json

import pytest

from data_cases import byte_tokenizer, chat, write
from runs import assert_same_run, column, command, write_inputs
from sennit.cli import main
from sennit.train.demo import write_untrained_model


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("data"))
    write_untrained_model(folder / "chatty", vocab_size=257, hidden_size=32, moe_intermediate_size=16)
    byte_tokenizer().save_pretrained(folder / "chatty")
    write(folder / "chats.jsonl", [{"messages": chat("Hi\x1b[2J", "Hello"), "id": 7}])
    return folder


def test_it_shows_rows_and_what_is_unused_and_reads_no_weights(inputs, tmp_path, capsys):
    model = tmp_path / "model"
    model.mkdir()
    for file in (inputs / "chatty").iterdir():
        write(model / file.name, file.read_bytes())
    write(model / "model.safetensors", "Not to be read.")
    line = ["data", str(model), str(inputs / "chats.jsonl"), "--seq-len", "64", "--cache-dir", str(tmp_path / "c")]
    assert main(line) == 0
    out = capsys.readouterr().out
    assert "[user]Hi\\x1b[2J<e>\n[assistant]⟦Hello<e>⟧" in out and "unused column 'id': 1" in out
    assert main([*line, "--json"]) == 0
    (source,) = json.loads(capsys.readouterr().out)["sources"]
    assert source["labels"] == 6 and source["shown"][0][1] == {"text": "Hello<e>", "learned": True}
    for text, cause in (("{% if messages", "Cannot use the chat template"), ("Hello", "is no chat template")):
        assert main([*line, "--chat-template", str(write(tmp_path / "t.jinja", text))]) == 2
        assert cause in capsys.readouterr().err


def test_train_shows_a_row(inputs, tmp_path, capsys):
    assert main(command(inputs, tmp_path, "--steps", "1", "--seq-len", "64", model="chatty", data="chats.jsonl")) == 0
    assert "[assistant]⟦Hello<e>⟧" in capsys.readouterr().out


@pytest.mark.parametrize("out", ["set/run", "set"])
def test_a_mix_with_eval_data_resumes_exactly_with_its_folder_among_the_data(inputs, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "set/a.jsonl", [{"text": f"This is row {number}."} for number in range(9)])
    write(tmp_path / "b.txt", "Other words, of which there are a few."), write(tmp_path / "c.txt", "To measure on.")
    flags = "--mix", "b.txt=0.5", "--eval-data", "c.txt", "--save-every", "3", "--cache-dir", "set/cache"
    assert main(command(inputs, tmp_path / "unbroken", *flags, data=tmp_path / "set")) == 0
    assert main(command(inputs, tmp_path / out, *flags, data=tmp_path / "set")) == 0
    (newest,) = (tmp_path / out).glob("checkpoints/*-step-6")
    newest.rename(tmp_path / "lost"), (tmp_path / out / "model").rename(tmp_path / "lost model")
    monkeypatch.chdir(inputs)
    assert main(["train", "--config", str(tmp_path / out / "options.toml")]) == 0
    assert_same_run(tmp_path / out, tmp_path / "unbroken")
    assert len(column(tmp_path / out, "held_out_loss")) == 2
