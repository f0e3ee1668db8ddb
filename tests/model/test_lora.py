"""LoRA against stock peft in one process."""

import gc
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers

import reference
import sennit
from families import BALANCED, awkward_batches, ragged_batch, tiny_model
from harness import on_ranks
from kernel_cases import make_case, run_case
from parity import assert_parity, record, train_reference
from runs import column, command, write_inputs
from sennit.cli import main
from sennit.files.export import export_checkpoint
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.reference import reference_experts
from sennit.model.lora import add_lora

EVERYWHERE = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
WITH_ROUTER = EVERYWHERE | {"target_parameters": ["mlp.gate.weight", "experts.down_proj"], "use_rslora": True}
BATCH = ragged_batch(3, 9)


def adapted(family, settings=None, **overrides):
    """With adapters that are not zero."""
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings or EVERYWHERE)
    return peft.get_peft_model(tiny_model(family, **overrides), config)


def logits(model):
    return model.eval()(input_ids=BATCH["input_ids"], attention_mask=BATCH["attention_mask"]).logits.detach()


@pytest.mark.parametrize("path", ["looped", "grouped"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernel_with_updates_equals_plain_autograd(monkeypatch, path, transposed):
    monkeypatch.setattr(GroupedBackend, "suits", lambda *_: path == "grouped")
    case = make_case(20, 3, 2, transposed=transposed, biased=True, rank=4)
    reference.assert_equal_tensors(run_case(fused_experts, case), run_case(reference_experts, case), 1e-5)


@pytest.mark.parametrize(
    ("make_model", "ranks", "options"),
    [
        (partial(adapted, "mixtral", **BALANCED), 3, {"ep": 3, "recompute": True}),
        (partial(adapted, "gpt_oss"), 4, {"ep": 2, "zero": 3, "rebalance_every": 1}),
        (partial(adapted, "qwen3_moe", WITH_ROUTER, num_key_value_heads=1), 2, {"tp": 2, "clip": 0.1}),
        (partial(adapted, "granitemoe", tie_word_embeddings=True), 2, {"pp": 2, "schedule": "zero-bubble"}),
        (partial(adapted, "qwen2_moe"), 4, {"ep": 2, "tp": 2, "pp": 2}),
        (partial(adapted, "llama", {"target_modules": ["up_proj", "down_proj", "lm_head"]}), 4, {"tp": 2, "zero": 2}),
    ],
)
@pytest.mark.sweep(4)
def test_equal_to_stock_peft(make_model, ranks, options):
    assert_parity(make_model, ranks, **options)


def train_and_export(make_model, folder, options):
    model = make_model()
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    engine.step(BATCH)
    engine.export(folder / "adapter")
    engine.export(folder / "merged", merge=True)
    engine.save(folder / "saved")
    return engine.predict(BATCH), engine.model.model.layers[0].self_attn.o_proj.weight_lora_A.shape


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", WITH_ROUTER), ("gpt_oss", EVERYWHERE | {"modules_to_save": ["lm_head"], "bias": "lora_only"})],
)
def test_stock_loaders_give_the_engines_logits(tmp_path, family, settings):
    job = partial(adapted, family, settings), tmp_path, {"ep": 2, "tp": 2}
    expected, shape = on_ranks(train_and_export, 2, *job)[0]
    assert shape == (3, 16), "TP has to split the adapted layers too"
    assert not torch.allclose(logits(adapted(family, settings)), expected, atol=1e-3)
    for merge in (False, True):
        export_checkpoint(tmp_path / "saved", tmp_path / f"later-{merge}", merge=merge)
    loaded = [peft.PeftModel.from_pretrained(tiny_model(family), tmp_path / n) for n in ("adapter", "later-False")]
    loaded += [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("merged", "later-True")]
    for model in loaded:
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-5)


def test_a_saved_adapter_on_an_opened_model_trains_on(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "base")
    adapted("mixtral").save_pretrained(tmp_path / "adapter")
    load = partial(peft.PeftModel.from_pretrained, model_id=tmp_path / "adapter", is_trainable=True)
    model, batches = load(sennit.open_model(tmp_path / "base")), awkward_batches()
    steps = record(sennit.parallelize(model, reference.sgd(model)), batches)
    reference.assert_equal_steps(steps, train_reference(partial(adapted, "mixtral"), batches, {}))
    model = load(sennit.open_model(tmp_path / "base"), low_cpu_mem_usage=True)
    with pytest.raises(sennit.ModelError, match="has no values"):
        sennit.parallelize(model, reference.sgd(model))


def start_in_bf16(folder, options):
    torch.manual_seed(0)
    model = add_lora(sennit.open_model(folder), 4)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = sennit.parallelize(model, optimizer, precision="bf16", **options)
    first = engine.full_parameters()
    engine.step(BATCH)
    masters = optimizer.param_groups[0]["params"]
    return first, {(each.requires_grad, each.dtype, each in optimizer.state, each.grad is None) for each in masters}


def test_new_adapters_are_the_same_in_every_layout_and_frozen_weights_stay_bf16(tmp_path):
    tiny_model("qwen3_moe").bfloat16().save_pretrained(tmp_path)
    alone, _ = start_in_bf16(tmp_path, {})
    split, kinds = on_ranks(start_in_bf16, 2, tmp_path, {"ep": 2, "tp": 2})[1]
    torch.testing.assert_close(split, alone, rtol=0, atol=0)
    assert all(bool(value.any()) != ("lora_B" in name) for name, value in alone.items())
    assert kinds == {(True, torch.float32, True, True), (False, torch.bfloat16, False, True)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "DoRA"),
        (peft.LoraConfig(target_modules=["embed_tokens"]), "embed_tokens is peft's Embedding"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "IA3Config"),
    ],
)
def test_other_adapters_are_refused_and_left_whole(config, message):
    model = peft.get_peft_model(tiny_model("llama"), config)
    before = logits(model)
    with pytest.raises(sennit.ModelError, match=message):
        sennit.parallelize(model, reference.sgd(model))
    assert torch.equal(logits(model), before)


def test_the_command_trains_resumes_and_merges(tmp_path, capsys):
    inputs = write_inputs(tmp_path)
    arguments = command(inputs, tmp_path / "run", "--lora-rank", "4")
    assert main(arguments) == 1 and "nothing to adapt" in capsys.readouterr().err
    config = transformers.AutoConfig.from_pretrained(inputs / "model")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(inputs / "model")
    arguments.remove("--from-scratch")
    assert main([*arguments, "--nproc", "2", "--ep", "2"]) == 0
    assert column(tmp_path / "run", "loss")[-1] < column(tmp_path / "run", "loss")[0]
    expected = logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model"))
    assert main([*arguments, "--merge"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert not (tmp_path / "run/model/adapter_config.json").exists()
    torch.testing.assert_close(logits(merged), expected, rtol=1e-4, atol=1e-5)


def test_the_engine_does_not_keep_the_factors_that_the_model_came_with():
    model = adapted("mixtral")
    factors = [weakref.ref(parameter) for parameter in model.parameters() if parameter.requires_grad]
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=0.1))
    gc.collect()
    assert factors and not any(factor() is not None for factor in factors)
    assert engine.step(BATCH).loss > 0
