"""What `sennit train` trains and adapts, and whether peft gets the trained model back."""

import json
import re
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers

import reference
import sennit
from data_cases import byte_tokenizer
from families import if_installed, ragged_batch, tiny_model
from image_cases import multimodal_model
from runs import assert_same_run, column, command, weights
from sennit.cli import main
from sennit.model.lora import add_lora
from sennit.model.lora.targets import choose_targets
from sennit.probe.shrink import seeded_model
from sennit.train.resume import identify
from shipped import small_config

IDS = ragged_batch(2, 9)["input_ids"]
LORA = ("--lora-rank", "2")


def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits.detach()


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def reloaded(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def save(model, folder):
    model.save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "text.txt").write_text("A <knot> is tied, and a sennit is plaited. " * 6)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    model = seeded_model(small_config("deepseek_v3"))
    model.resize_token_embeddings(len(byte_tokenizer()), mean_resizing=False)
    return save(model, tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return save(multimodal_model("qwen3_vl_moe", vocabulary=264, image_token=263), tmp_path_factory.mktemp("vision"))


def train(inputs, out, *flags, **names):
    return main(command(inputs, out, *flags, *["--steps", "2"] * ("--steps" not in flags), **names))


def train_and_export(model, folder):
    engine = sennit.parallelize(model, reference.sgd(model), balance="none")
    before = engine.predict({"input_ids": IDS})
    for _ in range(2):
        engine.step({"input_ids": IDS, "labels": IDS})
    engine.export(folder / "adapter")
    engine.export(folder / "merged", merge=True)
    after = engine.predict({"input_ids": IDS})
    assert not torch.allclose(before, after, atol=1e-4)
    return after


@pytest.mark.parametrize(
    "family", if_installed("llama4", "qwen3_5_moe", "qwen3_vl_moe", "gemma4", "kimi_k25", "nemotron_h", "gpt_oss")
)
@pytest.mark.sweep(3)
def test_peft_loads_the_trained_model(family, tmp_path):
    stock = multimodal_model(family) if family == "gemma4" else seeded_model(small_config(family))
    stock.save_pretrained(tmp_path / "base")
    expected = train_and_export(add_lora(sennit.open_model(tmp_path / "base"), 2), tmp_path)
    saved = weights(tmp_path / "adapter")
    assert any(".experts." in key for key in saved) and not any("vis" in key for key in saved)
    assert any(".linear_attn." in key for key in saved) == (family == "qwen3_5_moe")
    assert_same_logits(logits(reloaded(tmp_path / "adapter")), expected)
    assert_same_logits(logits(type(stock).from_pretrained(tmp_path / "merged")), expected)
    again = sennit.open_model(tmp_path / "adapter")
    assert_same_logits(sennit.parallelize(again, reference.sgd(again)).predict({"input_ids": IDS}), expected)


@pytest.mark.parametrize("opener", [sennit.open_model, transformers.AutoModelForCausalLM.from_pretrained])
def test_an_adapter_of_ones_own_has_its_class_and_its_grown_frozen_embeddings(opener, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "base")
    base, tokenizer = opener(tmp_path / "base"), byte_tokenizer()
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = train_and_export(peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"])), tmp_path)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_same_logits(logits(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")), expected)


def test_many_shared_experts_are_not_taken_for_routed_ones(tmp_path):
    tiny_model("qwen2_moe", num_hidden_layers=7, layer_types=["full_attention"] * 7).save_pretrained(tmp_path / "base")
    base = sennit.open_model(tmp_path / "base")
    expected = train_and_export(add_lora(base, 2, targets=choose_targets(base, ["shared_expert"])), tmp_path)
    assert_same_logits(logits(reloaded(tmp_path / "adapter")), expected)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["q_proj", "self_attn.v_proj"], {"q_proj.weight", "v_proj.weight"}),
        (["mlp"], {"experts.gate_up_proj", "experts.down_proj"}),
        (["up_proj", "gate"], {"experts.gate_up_proj", "gate.weight"}),
    ],
)
def test_targets_are_chosen_by_name(names, expected):
    assert {".".join(name.split(".")[-2:]) for name in choose_targets(tiny_model("qwen3_moe"), names)} == expected


@pytest.mark.parametrize(
    ("inputs", "flags", "message"),
    [
        ("text", [*LORA, "--lora-targets", "o_proj,qq_proj"], "names 'qq_proj', but"),
        ("text", ["--lora-targets", "o_proj"], "Add --lora-rank"),
        ("text", ["--train-vision"], "has no vision tower"),
        ("text", ["--add-token", " "], "blank token"),
        ("vision", [*LORA, "--lora-targets", "qkv"], "Add --train-vision"),
    ],
)
def test_flags_that_do_not_fit_are_refused(request, inputs, flags, message, tmp_path, capsys):
    assert train(request.getfixturevalue(inputs), tmp_path, *flags) == 2
    assert message in capsys.readouterr().err


def test_the_tower_is_frozen_unless_asked_and_a_stored_run_keeps_its_choice(vision, tmp_path, capsys):
    def is_frozen(out, *flags):
        assert train(vision, tmp_path / out, *flags) == 0
        return "Frozen, without --train-vision: model.visual." in capsys.readouterr().out

    assert is_frozen("new") and not is_frozen("asked", "--train-vision") and not is_frozen("asked", "--steps", "3")
    assert train(vision, tmp_path / "new", "--train-vision") == 2
    assert "train_vision=False, not True" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [(), (*LORA,)])
def test_a_run_from_before_these_options_keeps_what_it_trained(vision, flags, tmp_path, capsys):
    def without_new_keys(*arguments):
        return {k: v for k, v in identify(*arguments).items() if k not in ("train_vision", "lora_targets", "add_token")}

    with mock.patch("sennit.train.setup.identify", without_new_keys):
        assert train(vision, tmp_path, *flags, "--train-vision", *["--lora-targets", "qkv,q_proj"] * bool(flags)) == 0
    summary, keys = capsys.readouterr().out.partition("Data:")[0], weights(tmp_path / "model").keys()
    for steps in ("3", "4"):
        assert train(vision, tmp_path, *flags, "--steps", steps) == 0
        assert capsys.readouterr().out.startswith(summary) and weights(tmp_path / "model").keys() == keys
    assert any("visual" in key for key in keys)


def test_an_adapter_with_new_tokens_and_moved_biases_is_trained_on(text, tmp_path, capsys):
    first, flags = tmp_path / "first", [*LORA, "--lora-targets", "o_proj,experts", "--add-token", "<knot>"]
    flags += ["--balance", "bias", "--bias-rate", "0.1", "--steps", "4", "--save-every", "2"]
    assert train(text, first, *flags) == 0
    shutil.copytree(first, tmp_path / "resumed", ignore=shutil.ignore_patterns("*-step-4", "model"))
    assert main(["train", "--config", str(first / "options.toml"), "--out", str(tmp_path / "resumed")]) == 0
    assert_same_run(tmp_path / "resumed", first)
    new, model = len(byte_tokenizer()), reloaded(first / "model")
    assert new in transformers.AutoTokenizer.from_pretrained(first / "model")("A <knot>.")["input_ids"]
    start = weights(text / "model")["model.embed_tokens.weight"].mean(0)
    assert not torch.allclose(model.get_input_embeddings().weight[new], start, atol=1e-3)
    assert main(["export", str(first), str(tmp_path / "merged"), "--merge"]) == 0
    assert_same_logits(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(model))

    assert train(text, tmp_path / "whole", model=tmp_path / "merged") == 0
    assert train(text, tmp_path / "second", "--nproc", "2", "--ep", "2", model=first / "model") == 0
    assert column(tmp_path / "second", "loss")[0] == pytest.approx(column(tmp_path / "whole", "loss")[0], rel=1e-5)
    before, after = weights(first / "model"), weights(tmp_path / "second/model")
    assert before.keys() == after.keys() and any(key.endswith("correction_bias") for key in after)
    # An expert that gets no token does not change, so a layer's experts count as one.
    stacks = {key: re.sub(r"experts\.\d+", "experts", key) for key in after}
    changed = {stack for key, stack in stacks.items() if not after[key].equal(before[key])}
    assert changed == {stack for stack in stacks.values() if not stack.endswith("correction_bias")}
    assert train(text, tmp_path / "third", "--merge", model=first / "model") == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "third/model")
    assert_same_logits(logits(merged), logits(reloaded(tmp_path / "second/model")))
    assert main(["plan", str(first / "model"), "--ranks", "2", "--memory", "8GiB"]) == 0
    assert train(text, tmp_path / "no", *LORA, model=first / "model") == 2
    assert "Leave out --lora-rank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, "Set base_model_name_or_path"),
        ({"peft_type": "IA3"}, "only plain LoRA"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["kv_b_proj"]}, "does not fit"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(text, change, message, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(text / "model")
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["o_proj"])).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(sennit.ModelError, match=message):
        sennit.open_model(tmp_path)


def test_a_whole_model_gets_new_tokens_and_the_summary_tells_of_its_files(text, tmp_path, capsys):
    shutil.copytree(text / "model", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = "--add-token", "<knot>", "--add-token", "[a,b]", "--trainable", "norm"
    assert train(text, tmp_path / "run", *flags, model=tmp_path / "bare") == 0
    assert "It starts from random weights." in capsys.readouterr().out
    new, tokenizer = len(byte_tokenizer()), transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert tokenizer.convert_tokens_to_ids(["<knot>", "[a,b]"]) == [new, new + 1]
    table = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").get_input_embeddings().weight
    assert len(table) == new + 2 and not table[new].equal(table[new + 1])


def test_qlora_with_offload_and_the_lean_optimizer_resumes_exactly(text, tmp_path, capsys):
    flags = [*LORA, "--quantize", "nf4", "--offload", "optimizer,weights", "--steps", "4", "--save-every", "2"]
    assert train(text, tmp_path / "first", *flags, "--optimizer", "lean-adamw") == 0
    shutil.copytree(tmp_path / "first", tmp_path / "resumed", ignore=shutil.ignore_patterns("*-step-4", "model"))
    assert train(text, tmp_path / "resumed", *flags) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "first")
    assert train(text, tmp_path / "resumed", *LORA) == 2 and "quantize='nf4', not None" in capsys.readouterr().err
