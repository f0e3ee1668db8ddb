"""`sennit upcycle`."""

import pytest
import torch
import transformers

from families import COMMON, ragged_batch, randomise
from sennit.cli import main

LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 100.0}


def upcycle(folder, family, *flags, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | settings)
    randomise(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder / "dense")
    return main(["upcycle", str(folder / "dense"), "--out", str(folder / "moe"), *flags])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROPE, "dtype": torch.bfloat16}),
        ("mistral", {"sliding_window": 4, "head_dim": 16}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
    ],
)
def test_the_moe_gives_the_dense_logits(tmp_path, family, settings):
    assert upcycle(tmp_path, family, "--experts", "5", "--top-k", "3", **settings) == 0
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, ragged_batch(2, 20)["input_ids"]
    dense, moe = (load(tmp_path / name, dtype=torch.float32) for name in ("dense", "moe"))
    output = moe(ids, output_router_logits=True)
    torch.testing.assert_close(output.logits, dense(ids).logits, rtol=0, atol=1e-5)
    assert output.router_logits[0].argmax(dim=-1).unique().numel() > 1
    assert moe.model.layers[1].mlp.experts.down_proj.shape == (5, 32, 24) and moe.config.num_experts_per_tok == 3
    assert load(tmp_path / "moe").dtype == settings.get("dtype", torch.float32)


@pytest.mark.parametrize(
    ("family", "settings", "flags", "message"),
    [
        ("gemma2", {}, [], "no stock MoE family computes the same"),
        ("llama", {"mlp_bias": True}, [], "no place for model.layers.0.mlp.gate_proj.bias"),
        ("llama", {"attention_bias": True}, [], "no place for model.layers.0.self_attn.q_proj.bias"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, [], "sliding window"),
        ("llama", {}, ["--experts", "2", "--top-k", "3"], "experts=2 must be from top_k=3"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(tmp_path, capsys, family, settings, flags, message):
    assert upcycle(tmp_path, family, *flags, **settings) != 0
    assert message in capsys.readouterr().err and not (tmp_path / "moe").exists()


def test_no_model_is_overwritten(tmp_path, capsys):
    assert upcycle(tmp_path, "llama") == 0
    assert upcycle(tmp_path, "qwen2") == 1 and "already holds a model" in capsys.readouterr().err
    assert transformers.AutoConfig.from_pretrained(tmp_path / "moe").model_type == "mixtral"
