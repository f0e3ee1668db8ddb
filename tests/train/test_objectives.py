"""`sennit train` with preferences, with a teacher, and with samples."""

import json

import datasets
import pytest
import torch
import transformers

from data_cases import BYTES, chat, corpus_of, epoch, learned, texts, write
from families import tiny_model
from runs import assert_same_run, column, command
from sennit.cli import main
from sennit.errors import DataError

WORDS = ["rope", "knot", "braid", "sail", "mast", "hull", "keel"]
PAIRS = [
    {"prompt": chat(f"A {word}?"), "chosen": chat("", f"Aye, {word}.")[1:], "rejected": chat("", "No" * size)[1:]}
    for size, word in enumerate(WORDS, start=1)
]
DPO = ["--objective", "dpo", "--seq-len", "64", "--batch", "2"]


@pytest.fixture
def inputs(tmp_path):
    for name, family in (("model", "qwen3_moe"), ("teacher", "llama")):
        tiny_model(family, vocab_size=len(BYTES), eos_token_id=BYTES.eos_token_id).save_pretrained(tmp_path / name)
        BYTES.save_pretrained(tmp_path / name)
    write(tmp_path / "pairs.jsonl", PAIRS)
    write(tmp_path / "chats.jsonl", [{"messages": pair["prompt"] + pair["chosen"]} for pair in PAIRS])
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "yes", "rejected": "no"},
        {"Prompt": chat("Q"), "Chosen": chat("", "yes")[1:], "Rejected": chat("", "no")[1:]},
        {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"prompt": "Q", "chosen": chat("Q", "yes"), "rejected": chat("Q", "no"), "messages": chat("Q", "yes")},
        {"chosen": json.dumps(chat("Q", "yes")), "rejected": json.dumps(chat("Q", "no"))},
    ],
)
def test_each_form_of_a_pair_gives_the_same_rows(tmp_path, row):
    batch = epoch(corpus_of(write(tmp_path / "a.jsonl", [row]), tmp_path, objective="dpo"))
    assert learned(batch) == ["yes<e>", "no<e>"] and all(text.startswith("[user]Q<e>") for text in texts(batch))


def test_pairs_that_are_not_used_are_counted_and_whole_texts_are_parted_between_words(tmp_path):
    rows = [{"chosen": "The sky is blue.", "rejected": "The sky is black."}, {"chosen": "same", "rejected": "same"}]
    path = write(tmp_path / "a.jsonl", [*rows, {"chosen": "x " * 40 + "a", "rejected": "x " * 40 + "b"}])
    corpus = corpus_of(path, tmp_path, seq_len=32, objective="dpo")
    assert learned(epoch(corpus)) == [" blue.<e>", " black.<e>"]
    assert sorted(corpus.parts[0].corpus.facts["notes"].values()) == [1, 1]
    with pytest.raises(DataError, match="--objective dpo"):
        corpus_of(path, tmp_path)


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "sigmoid-norm"])
@pytest.mark.sweep(3)
def test_five_steps_equal_trls(inputs, loss):
    import trl

    # Without a template, since TRL would also learn the newline that follows a chat's stop token.
    rows = [
        {"prompt": f"A {word}?", "chosen": f" Aye, {word}.", "rejected": " No" * n} for n, word in enumerate(WORDS, 1)
    ]
    (inputs / "model/chat_template.jinja").unlink()
    write(inputs / "plain.jsonl", rows)
    flags = [*DPO[:-1], "7", "--dpo-loss", loss, "--steps", "5", "--lr", "1e-3", "--warmup", "0", "--nproc", "2"]
    assert main(command(inputs, inputs / "run", *flags, "--ep", "2", data="plain.jsonl")) == 0

    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings |= {"max_steps": 5, "learning_rate": 1e-3, "lr_scheduler_type": "cosine", "per_device_train_batch_size": 7}
    settings |= {"router_aux_loss_coef": 0.0}  # TRL adds a balance term even where the config turns it off.
    config = trl.DPOConfig(
        inputs / "trl", loss_type=loss.replace("-", "_"), logging_steps=1, save_strategy="no", **settings
    )
    model, frozen = (transformers.AutoModelForCausalLM.from_pretrained(inputs / "model") for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model", pad_token="<e>")
    trainer = trl.DPOTrainer(
        model, frozen, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    for ours, theirs in (("loss", "loss"), ("margin", "rewards/margins")):
        expected = [line[theirs] for line in trainer.state.log_history if theirs in line]
        assert column(inputs / "run", ours) == pytest.approx(expected, rel=2e-4, abs=1e-5)
    assert column(inputs / "run", "loss")[-1] < 0.99 * column(inputs / "run", "loss")[0]


def test_a_preference_run_keeps_its_reference_and_reports_margins_and_samples(inputs, capsys):
    prompts = write(inputs / "prompts.txt", "\ufeffA <b>knot</b>?\n\nA sail?\n")
    flags = [*DPO, "--held-out", "2", "--warmup", "0", "--sample-prompts", str(prompts), "--sample-tokens", "3"]
    line = command(inputs, out := inputs / "run", *flags, "--save-every", "3", data="pairs.jsonl")
    assert main(line) == 0 and "for 7 pairs" in capsys.readouterr().out
    assert column(out, "loss")[0] == pytest.approx(torch.tensor(2).log().item(), abs=1e-5)
    assert column(out, "held_out_accuracy")[-1] == 1 and column(out, "held_out_margin")[-1] > 0.1
    assert [[each["prompt"] for each in some] for some in column(out, "samples")] == [["A <b>knot</b>?", "A sail?"]] * 2

    (unbroken := inputs / "unbroken").mkdir()
    (out / "model").rename(unbroken / "model")
    (unbroken / "metrics.jsonl").write_bytes((out / "metrics.jsonl").read_bytes())
    max((out / "checkpoints").glob("*-step-*")).rename(inputs / "lost")
    assert main(line) == 0 and "Computing the reference" not in capsys.readouterr().out
    assert_same_run(out, unbroken)
    assert main([*line, "--dpo-beta", "0.2"]) == 2 and "dpo_beta=0.1" in capsys.readouterr().err

    assert main(["report", str(out)]) == 0
    page = (out / "report.html").read_text()
    assert all(text in page for text in ("Margin", "Accuracy", "Samples at step 6", "A &lt;b&gt;knot"))


def test_a_student_comes_closer_to_its_teacher(inputs, capsys):
    flags = ["--objective", "distill", "--seq-len", "64", "--teacher"]
    line = command(
        inputs, inputs / "run", *flags, str(inputs / "teacher"), "--nproc", "2", "--ep", "2", data="chats.jsonl"
    )
    assert main(line) == 0
    assert column(inputs / "run", "loss")[-1] < 0.7 * column(inputs / "run", "loss")[0]
    assert (
        main(command(inputs, inputs / "same", *flags, str(inputs / "model"), "--steps", "1", data="chats.jsonl")) == 0
    )
    assert abs(column(inputs / "same", "loss")[0]) < 1e-6
    assert main(command(inputs, inputs / "bad", *flags[:-1], data="chats.jsonl")) == 2
    assert "--teacher MODEL" in capsys.readouterr().err
