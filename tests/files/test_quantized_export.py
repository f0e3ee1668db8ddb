"""Exports in FP8, MXFP4 and INT4, as transformers and compressed-tensors read them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reference
import sennit
from families import ragged_batch
from harness import on_ranks
from quantized_models import as_loaded, bytes_of, write_model
from runs import weights
from sennit.cli import main
from sennit.model.lora import add_lora
from shipped import write_release

BATCH = ragged_batch(4, 12)


def export_untrained(source, out, options):
    model = add_lora(sennit.open_model(source), 2) if options.pop("lora", False) else sennit.open_model(source)
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    engine.export(out / "export", "quantized")
    engine.save(out / "checkpoints")


@pytest.mark.parametrize(
    ("release", "options"),
    [
        ("gpt-oss", {"ep": 2, "lora": True, "precision": "bf16"}),
        ("DeepSeek-V3", {"ep": 2, "lora": True, "precision": "bf16"}),
        ("Kimi-K2.5", {"zero": 3}),
    ],
)
def test_what_was_not_trained_stays_bit_for_bit(release, options, tmp_path):
    write_release(release, source := tmp_path / "source")
    on_ranks(export_untrained, 2, source, tmp_path, options)
    assert main(["export", str(tmp_path / "checkpoints"), str(tmp_path / "again"), "--dtype", "quantized"]) == 0
    for out in (tmp_path / "export", tmp_path / "again"):
        assert bytes_of(out) == bytes_of(source)
        ours, theirs = (json.loads((each / "config.json").read_text()) for each in (out, source))
        for level in (lambda config: config, lambda config: config.get("text_config", {})):
            assert level(ours).get("quantization_config") == level(theirs).get("quantization_config")


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("family", "dtype", "error"),
    [
        ("qwen3_moe", "fp8", 0.03),
        ("mixtral", "int4", 0.11),
        ("gpt_oss", "mxfp4", 0.13),
        ("qwen3_moe", "mxfp4", 0.13),
        ("granitemoe", "fp8", 0.03),
        ("llama", "fp8", 0.03),
    ],
)
def test_a_plain_model_is_quantized_and_then_trains_and_exports_as_a_source(family, dtype, error, tmp_path):
    plain = write_model(family, tmp_path / "plain")
    sennit.parallelize(sennit.open_model(tmp_path / "plain"), None).export(source := tmp_path / "source", dtype)
    assert size_of(source) < 0.62 * size_of(tmp_path / "plain")

    model = sennit.open_model(source)
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
    loaded = as_loaded(source)
    torch.testing.assert_close(
        loaded, {name: each.bfloat16() for name, each in engine.full_parameters().items()}, rtol=0, atol=0
    )
    errors = [(loaded[name] - each).float().norm() / each.float().norm() for name, each in plain.named_parameters()]
    assert error / 2 < max(errors) < error

    engine.step(BATCH)
    survival = engine.export(out := tmp_path / "out", "quantized")
    assert weights(out).keys() == weights(source).keys() and size_of(out) == size_of(source)
    trained, rounded = engine.full_parameters(), as_loaded(out)
    assert all((rounded[name] - each).norm() < error * each.norm() for name, each in trained.items())
    assert 0 < survival.share < 1.1 and survival.relative_error > 0


def test_experts_that_the_source_stacks_are_written_one_by_one_where_transformers_reads_that(tmp_path):
    plain = write_model("qwen3_moe", tmp_path / "plain")
    save_file(plain.state_dict(), tmp_path / "plain/model.safetensors")
    engine = sennit.parallelize(sennit.open_model(tmp_path / "plain"), None, qat="int4")
    engine.export(tmp_path / "quantized", "quantized")
    engine.export(tmp_path / "rounded")
    assert "model.layers.0.mlp.experts.1.up_proj.weight_packed" in weights(tmp_path / "quantized")
    torch.testing.assert_close(as_loaded(tmp_path / "quantized"), as_loaded(tmp_path / "rounded"), rtol=0, atol=0)


def test_the_export_says_when_rounding_has_erased_the_training(tmp_path, caplog):
    write_model("mixtral", tmp_path / "plain")
    sennit.parallelize(sennit.open_model(tmp_path / "plain"), None).export(tmp_path / "source", "mxfp4")
    model = add_lora(sennit.open_model(tmp_path / "source"), 2)
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    engine.step(BATCH)
    assert engine.export(tmp_path / "out", "quantized").share < 0.05
    assert "% of what training changed" in caplog.text


@pytest.mark.parametrize(
    ("family", "dtype", "cause"),
    [
        ("mixtral", "quantized", "no format of its own"),
        ("granitemoe", "int4", "stack them"),
        ("llama", "int4", "has none"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(family, dtype, cause, tmp_path):
    write_model(family, tmp_path / "plain")
    with pytest.raises(sennit.ModelError, match=cause):
        sennit.parallelize(sennit.open_model(tmp_path / "plain"), None).export(tmp_path / "out", dtype)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_copy", [True, False])
def test_the_multi_token_prediction_layer_follows_the_embedding_and_the_head(is_copy, tmp_path):
    write_model("qwen3_moe", source := tmp_path / "source")
    tensors = weights(source)
    copies = {"model.layers.2.embed_tokens.weight": "model.embed_tokens.weight"}
    copies["model.layers.2.shared_head.head.weight"] = "lm_head.weight"
    shipped = {key: tensors[table] * (1 if is_copy else 2) for key, table in copies.items()}
    shipped["model.layers.2.eh_proj.weight"] = torch.randn(64, 128)
    save_file(tensors | shipped, source / "model.safetensors")

    model = sennit.open_model(source)
    rows = model.config.vocab_size
    model.resize_token_embeddings(rows + 3)
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
    engine.step(BATCH)
    engine.export(tmp_path / "out")
    exported = weights(tmp_path / "out")
    assert torch.equal(exported["model.layers.2.eh_proj.weight"], shipped["model.layers.2.eh_proj.weight"])
    for key, table in copies.items():
        assert not torch.equal(exported[table][:rows], tensors[table])
        assert torch.equal(
            exported[key], exported[table] if is_copy else torch.cat([shipped[key], exported[table][rows:]])
        )
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").vocab_size == rows + 3
