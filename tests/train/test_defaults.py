"""The shortest command learns all of the data, and a run that goes wrong says so."""

import json
import random
import shutil
import tomllib
from collections import Counter
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sennit
from data_cases import BYTES, byte_tokenizer, chat, write
from families import if_installed, tiny_model
from installed_families import sample_config
from runs import assert_same_run, column, weights
from sennit.cli import main
from sennit.data.options import DataOptions
from sennit.engine.step import Step
from sennit.errors import OptionError
from sennit.probe.shrink import seeded_model, shrink
from sennit.train.defaults import require_busy_ranks
from sennit.train.objectives import objective_of
from sennit.train.settings import Job, Settings, TrainOptions

SMALL = {"vocab_size": len(BYTES), "eos_token_id": BYTES.eos_token_id, "max_position_embeddings": 4096}
PAIRS = [{"prompt": f"Q{n}", "chosen": "Aye", "rejected": "No" * n} for n in range(1, 7)]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny_model("qwen3_moe", num_hidden_layers=1, **SMALL).bfloat16(), "model")
    write(tmp_path / "chats.jsonl", [{"messages": chat(f"Knot {n}?", "A bowline." * (n % 3 + 1))} for n in range(20)])
    write(tmp_path / "pairs.jsonl", PAIRS)


def save(model, folder, tokenizer=BYTES):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(flags="", model="model", data="chats.jsonl", out="run"):
    return main(["train", model, data, "--out", out, "--cache-dir", "cache", *flags.split()])


def options_of(folder):
    return tomllib.loads((folder / "options.toml").read_text())


def test_with_only_a_model_and_chats_every_answer_token_is_learned_once(tmp_path):
    draw, seen, step = random.Random(0), Counter(), sennit.Engine.step
    answers = [
        "".join(draw.choices("abcdefgh ", k=length - 20)) + "." for length in (200, 3000, *range(300, 2800, 190))
    ]
    write(tmp_path / "long.jsonl", [{"messages": chat("Q", answer)} for answer in answers])

    def noting(engine, batch, local):
        labels = batch["labels"][batch["labels"] != -100]
        seen.update(BYTES.decode(labels).split("<e>")[:-1])
        return step(engine, batch)

    with mock.patch.object(sennit.Engine, "step", noting):
        assert train(data="long.jsonl") == 0
    assert seen == Counter(answers) and len(column(tmp_path / "run", "step")) == 2
    assert {each.dtype for each in weights(tmp_path / "run/model").values()} == {torch.bfloat16}


@pytest.mark.parametrize("flags", ["", "--auto"])
def test_only_the_step_that_has_the_long_row_runs_a_row_at_a_time(tmp_path, flags):
    rows = [{"messages": chat("Q", answer)} for answer in ["a" * 30] * 31 + ["b" * 2000]]
    write(tmp_path / "long.jsonl", rows)
    shapes, call = Counter(), Step.call_model

    def noting(step, args, inputs, *rest):
        shapes[tuple(inputs["input_ids"].shape)] += torch.is_grad_enabled()
        return call(step, args, inputs, *rest)

    # Eight rows of 2,000 tokens would not fit.
    with mock.patch.object(Step, "call_model", noting):
        assert train(f"--memory 12MiB --no-share-prefixes {flags}", data="long.jsonl") == 0
    assert shapes == {(8, 52): 3, (1, 56): 7, (1, 2022): 1}


def test_a_resume_from_the_stored_options_ends_its_epoch_as_the_unbroken_run_did(tmp_path):
    assert train("--save-every 1 --keep 9", out="unbroken") == 0
    for flags, out in ((["--config", "config/options.toml"], "config"), (["model", "chats.jsonl"], "again")):
        shutil.copytree("unbroken", out, ignore=shutil.ignore_patterns("model", "*-step-[23]"))
        assert main(["train", *flags, "--out", out, "--cache-dir", "cache"]) == 0
        assert_same_run(tmp_path / out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("flags", "rate"),
    [("", 2e-5), ("--lora-rank 2", 2e-3), ("--objective dpo", 1e-6), ("--objective dpo --lora-rank 2", 1e-5)],
)
def test_each_method_has_its_rate(tmp_path, flags, rate):
    assert train(f"{flags} --steps 1", data="pairs.jsonl" if "dpo" in flags else "chats.jsonl") == 0
    assert column(tmp_path / "run", "lr") == [rate] == [options_of(tmp_path / "run")["lr"]]


def test_a_default_batch_that_leaves_ranks_idle_names_the_one_that_fills_them(capsys):
    def check(ranks, **options):
        job = Job(Settings("m", "d", out="o"), TrainOptions(**options), DataOptions())
        require_busy_ranks(job, objective_of(job), ranks)

    check(8)
    check(16, tp=2)
    for ranks, options, batch in ((16, {}, 16), (8, {"micro_batch": 2}, 16)):
        with pytest.raises(OptionError, match=f"Give --batch {batch},"):
            check(ranks, **options)
    assert main(["plan", "model", "--ranks", "64", "--memory", "80GiB"]) == 2
    assert "Give --batch 64" in capsys.readouterr().err


def test_a_row_that_cannot_fit_names_the_length_that_would_and_what_that_loses(tmp_path, capsys):
    write(tmp_path / "long.jsonl", [{"messages": chat("Q", "a" * 3999)}])
    assert train("--memory 6MiB", data="long.jsonl") == 2
    length = capsys.readouterr().err.partition("--seq-len ")[2]
    kept = int(length.split()[0]) - 20
    assert f"loses {1 - kept / 4000:.1%} of the answers' tokens" in length
    assert train(f"--memory 6MiB --seq-len {length.split()[0]}", data="long.jsonl") == 0
    assert (
        main(["report", "run"]) == 0 and f"{1 - kept / 4000:.1%} of the" in (tmp_path / "run/report.html").read_text()
    )


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ("v2/model.safetensors", "Its weights are in v2"),
        ("model.safetensors.incomplete", "not whole"),
        ("a.h5", "a.h5"),
    ],
)
def test_a_folder_whose_weights_are_elsewhere_needs_from_scratch(tmp_path, capsys, place, said):
    (tmp_path / "model" / place).parent.mkdir(exist_ok=True)
    (tmp_path / "model/model.safetensors").rename(tmp_path / "model" / place)
    assert train() == 1 and said in capsys.readouterr().err
    assert train("--from-scratch --steps 1") == 0


def test_a_missing_head_is_refused_unless_the_user_has_added_it():
    tensors = load_file("model/model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    with pytest.raises(sennit.ModelError, match="have no lm_head.weight"):
        sennit.open_model("model")
    assert sennit.open_model("model", from_scratch="missing").lm_head.weight.is_meta
    save(tiny_model("qwen3_moe", tie_word_embeddings=True), "tied")
    untied = sennit.open_model("tied", tie_word_embeddings=False)
    assert untied.lm_head.weight is not untied.model.embed_tokens.weight


@pytest.mark.parametrize("flags", ["--steps 60", "--steps 1", pytest.param("--nproc 2 --ep 2", marks=pytest.mark.slow)])
def test_a_run_with_no_finite_step_stops_and_names_the_module(tmp_path, capsys, flags):
    tensors = load_file("model/model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.weight"][0, 0] = torch.inf
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    assert train(flags) == 1 and "comes out of model.layers.0.self_attn.o_proj" in capsys.readouterr().err
    assert len(column(tmp_path / "run", "step")) <= 3 and not list((tmp_path / "run").glob("*/*.safetensors"))


@pytest.mark.parametrize("factor", [torch.nan, 300.0])
def test_a_divergence_leaves_the_last_good_checkpoint(tmp_path, capsys, factor):
    step = sennit.Engine.step

    def blowing_up(engine, batch, local):
        report = step(engine, batch)
        if engine.steps == 4:
            engine.model.lm_head.weight.data.mul_(factor)
        return report

    with mock.patch.object(sennit.Engine, "step", blowing_up):
        assert train("--steps 40 --save-every 2 --keep 1") == 1
    assert "The checkpoint of step 2 is kept" in capsys.readouterr().err and not (tmp_path / "run/model").exists()
    assert [path.name[-6:] for path in (tmp_path / "run/checkpoints").glob("*-step-*")] == ["step-2"]


@pytest.mark.parametrize("family", if_installed("kolibri1_1"))
def test_a_model_that_padding_on_the_right_sways_learns_each_row_as_it_is_alone(tmp_path, family, caplog):
    config = shrink(sample_config(family))
    config.vocab_size = max(config.vocab_size, len(BYTES))
    save(model := seeded_model(config).eval(), "model")
    write(tmp_path / "two.jsonl", [{"messages": chat("Q", answer)} for answer in ("Aye", "A bowline holds well.")])
    assert train("--balance none", data="two.jsonl") == 0 and "padded on the right" not in caplog.text
    total = 0
    for answer in ("Aye", "A bowline holds well."):
        ids = BYTES(f"[user]Q<e>\n[assistant]{answer}<e>\n", return_tensors="pt")["input_ids"]
        logits = model(ids, use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits[19:-2], ids[0, 20:-1], reduction="sum").item()
    assert column(tmp_path / "run", "loss") == pytest.approx([total / 26], rel=1e-5)


def test_a_damaged_reference_is_computed_again(tmp_path):
    flags = "--objective dpo --batch 2 --lr 1e-2 --save-every 1 --keep 9"
    assert train(flags, data="pairs.jsonl", out="unbroken") == 0
    shutil.copytree("unbroken", "run", ignore=shutil.ignore_patterns("model", "*-step-[23]"))
    file = tmp_path / "run/reference.safetensors"
    file.write_bytes(file.read_bytes()[:-48] + bytes(48))
    assert train(flags, data="pairs.jsonl") == 0
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), rel=1e-4)


@pytest.mark.parametrize("spare_rows", [-3, 5])
def test_a_teacher_may_have_other_spare_rows_and_no_change_of_it_goes_unseen(capsys, spare_rows):
    for name, rows in (("model", 3), ("teacher", 3 + spare_rows)):
        save(tiny_model("qwen3_moe", hidden_size=64, **SMALL | {"vocab_size": len(BYTES) + rows}), name)
    assert train("--objective distill --teacher teacher --steps 1") == 0
    tensors = load_file("teacher/model.safetensors")
    tensors["model.layers.1.mlp.gate.weight"][3, 5] += 1
    save_file(tensors, "teacher/model.safetensors", {"format": "pt"})
    assert (
        train("--objective distill --teacher teacher --steps 2") == 2 and "another teacher" in capsys.readouterr().err
    )


def test_under_peft_an_adapters_generation_stops_and_a_second_run_keeps_the_stop_tokens(tmp_path):
    tokenizer = byte_tokenizer(extra_special_tokens=["<base>"])
    base = tokenizer.convert_tokens_to_ids("<base>")
    save(tiny_model("llama", **SMALL | {"vocab_size": len(tokenizer), "eos_token_id": base}), "model", tokenizer)
    write(tmp_path / "one.jsonl", [{"messages": chat("Q", "Aye")}])
    assert (
        train("--lora-rank 8 --lora-targets all-linear,lm_head --lr 1e-2 --steps 60 --batch 1", data="one.jsonl") == 0
    )
    prompt = tokenizer("[user]Q<e>\n[assistant]", return_tensors="pt")
    output = peft.AutoPeftModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "Aye<e><base>"
    assert train("--steps 1", model="run/model", data="one.jsonl", out="second") == 0
    stops = json.loads((tmp_path / "second/model/generation_config.json").read_text())["eos_token_id"]
    assert stops == [base, tokenizer.eos_token_id]


def test_lora_dropout_all_linear_and_a_warm_up_in_steps(tmp_path):
    flags = "--lora-rank 2 --lora-targets all-linear --warmup-steps 2 --lr 0.1 --lr-schedule constant"
    save(tiny_model("qwen2_moe", num_hidden_layers=1, **SMALL), "model")
    assert train(flags, out="plain") == train(f"{flags} --lora-dropout 0.5") == 0
    assert column(tmp_path / "run", "lr") == [0.05, 0.1, 0.1]
    assert column(tmp_path / "run", "loss")[-1] != column(tmp_path / "plain", "loss")[-1]
    adapted = " ".join(weights(tmp_path / "run/model"))
    assert "shared_expert.up_proj" in adapted and "lm_head" not in adapted and "mlp.gate." not in adapted
    assert peft.AutoPeftModelForCausalLM.from_pretrained("run/model")


IDS = torch.arange(3, 12)[None]


def assert_same_logits(model, other):
    torch.testing.assert_close(model.eval()(IDS).logits, other.eval()(IDS).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("initialization", [True, "pissa", "olora"])
def test_an_adapters_folder_trains_on_and_merges(initialization):
    save(tiny_model("qwen3_moe", **SMALL), "model")
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=initialization, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), config)
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data += 0.05
    adapted.save_pretrained("adapter")
    assert main(["export", "adapter", "merged"]) == 2 and main(["export", "adapter", "merged", "--merge"]) == 0
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("merged"), adapted)
    assert train("--lr 1e-12 --steps 1", model="adapter") == 0
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/model"), adapted)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trains": "embed_tokens"},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_opened", [True, False])
def test_exports_of_a_model_with_tied_embeddings_are_the_trained_model(settings, is_opened):
    save(tiny_model("llama", tie_word_embeddings=True, **SMALL), "model")
    base = (sennit.open_model if is_opened else transformers.AutoModelForCausalLM.from_pretrained)("model")
    config = {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings
    trains = config.pop("trains", None)
    model = peft.get_peft_model(base, peft.LoraConfig(**config))
    if trains:
        model.get_input_embeddings().requires_grad_()
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1.0))
    for _ in range(2):
        engine.step({"input_ids": IDS, "labels": IDS})
    engine.export("adapter")
    engine.export("merged", merge=True)
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained("./adapter"),  # peft would look a bare name up on the Hub.
        transformers.AutoModelForCausalLM.from_pretrained("merged"),
    ):
        torch.testing.assert_close(loaded.eval()(IDS).logits, engine.predict({"input_ids": IDS}), rtol=1e-3, atol=1e-4)
    with_one_table = loaded.lm_head.weight.equal(loaded.model.embed_tokens.weight)
    assert loaded.config.tie_word_embeddings == with_one_table


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("train model chats.jsonl --out s4://bucket/run", "s4:// URL"),
        ("train model chats.jsonl --out run --cache-dir s3://me:secret@bucket", "has a password"),
        ("upcycle model --out s4://bucket/moe --experts 2", "s4:// URL"),
        ("train model chats.jsonl --out run --learning-rate 1e-4", "The nearest is --lr."),
        ("train model chats.jsonl --out run --max_seq_length=512", "The nearest is --seq-len."),
        ("train model chats.jsonl pairs.jsonl --out run", "For several data files"),
    ],
)
def test_a_mistake_in_the_command_gets_its_way_out(tmp_path, capsys, line, said):
    before = set(tmp_path.iterdir())
    assert main(line.split()) == 2 and said in capsys.readouterr().err and set(tmp_path.iterdir()) == before
