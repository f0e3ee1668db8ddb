"""`sennit prune` on files as their makers ship them, and on every installed family."""

import json
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.glm4_moe import modeling_glm4_moe

from data_cases import byte_tokenizer
from families import if_installed
from installed_families import moe_families, multimodal_moe_families
from pruning_cases import load_stock, prune_line, record, stock_loss, write_data, write_model
from runs import weights
from sennit import open_model, parallelize
from sennit.cli import main
from sennit.probe import pruning as trials
from sennit.probe.shrink import seeded_model
from sennit.pruning import pruner
from shipped import RELEASES, SIDE_FILES, small_config, write_release

WITH_MTP_EXPERTS = {"DeepSeek-V3", "GLM-4.5", "Qwen3.5-MoE"}
"""The small Nemotron-H has a layer for multi-token prediction too. That has no experts, and stays."""
REFUSED = {
    "deepseek_v4": "picks experts by their numbers, as hash routing does",
    "ernie4_5_vl_moe": "text never reaches model.language_model.layers.1.mlp.vision_moe.experts",
    "inkling_text": "gate.weight has the shape [10, 32], which is not one entry for each expert",
    "longcat_flash": "e_score_correction_bias has the shape [12], which is not one entry for each expert",
    "zaya": "balancing_biases has the shape [9], which is not one entry for each expert",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8) if tensor.ndim else tensor


def kept_for(key, out):
    (layer,) = re.findall(r"(?:layers|blocks)(\.\d+\.)", key)
    (kept,) = (it["kept"] for path, it in record(out)["layers"].items() if f"layers{layer}" in path)
    return kept


def unpacked(folder, to):
    """A quantized model's values, which stock transformers can run on a CPU. `tests/files` checks this reading."""
    parallelize(open_model(folder), None).export(to, "fp32")
    return to


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.sweep(11)
def test_a_release_keeps_its_form_bit_for_bit(release, data, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    whole = write_release(release, source).eval()
    assert main(prune_line(source, data, "--keep", 6, "--sizes", 6, "--out", out, "--nproc", 2, "--ep", 2)) == 0

    before, after = weights(source), weights(out)
    layers = whole.config.get_text_config().num_hidden_layers
    mtp = {key for key in before if key.startswith(("mtp.", f"model.layers.{layers}."))}
    left_out = mtp if release in WITH_MTP_EXPERTS else set()
    assert any("expert" in key for key in mtp) == bool(left_out) == bool(record(out)["left_out"])
    assert after.keys() == {key for key in before.keys() - left_out if not re.search(r"experts\.[67]\.", key)}
    for key, tensor in after.items():
        if expert := re.search(r"(?<=experts\.)\d+", key):
            expected = before[f"{key[: expert.start()]}{kept_for(key, out)[int(expert[0])]}{key[expert.end() :]}"]
        else:
            expected = before[key] if before[key].shape == tensor.shape else before[key][kept_for(key, out)]
        assert tensor.dtype == expected.dtype and torch.equal(as_bytes(tensor), as_bytes(expected)), key
    for name in (*SIDE_FILES, "tokenizer.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()

    is_quantized = RELEASES[release][1] != "bf16"
    assert ("quantization_config" in (out / "config.json").read_text()) == is_quantized
    smaller = load_stock(unpacked(out, tmp_path / "plain") if is_quantized else out)
    assert record(out)["held_out_loss"] == pytest.approx({"8": stock_loss(whole), "6": stock_loss(smaller)}, abs=1e-5)


@pytest.mark.parametrize("family", if_installed(*moe_families(), *multimodal_moe_families()))
@pytest.mark.slow
def test_a_family_is_pruned_right_or_refused_by_name(family, data, tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"
    config = small_config(family)
    text = config.get_text_config()
    if getattr(text, "unpadded_vocab_size", None):
        text.unpadded_vocab_size = text.vocab_size  # The tokenizer's bytes need all of it.
    seeded_model(config).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    status = main(prune_line(source, data, "--keep", 6, "--sizes", 6, "--out", out))
    if family in REFUSED:
        said = capsys.readouterr()
        assert status == 1 and not said.out and not out.exists()
        assert f"(model type {family}) cannot be pruned" in said.err and REFUSED[family] in said.err
    else:
        assert status == 0
        assert record(out)["held_out_loss"]["6"] == pytest.approx(stock_loss(load_stock(out)), abs=1e-5)


def with_tensors(folder, more):
    file = folder / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()} | more, file, {"format": "pt"})


def test_a_prediction_layer_with_experts_is_left_out_and_the_config_says_so(data, tmp_path, capsys):
    source, out = write_model("glm4_moe", tmp_path / "source", num_nextn_predict_layers=1), tmp_path / "out"
    extra = ("model.layers.2.mlp.experts.7.up_proj.weight", "model.layers.2.eh_proj.weight", "value_head.weight")
    with_tensors(source, {key: torch.ones(2, 2) for key in extra})
    assert main(prune_line(source, data, "--keep", 4, "--sizes", 4, "--out", out)) == 0
    assert "(model.layers.2.*) has experts that cannot be scored. It is left out" in capsys.readouterr().out
    assert [key for key in extra if key in weights(out)] == ["value_head.weight"]
    config = json.loads((out / "config.json").read_text())
    counts = [value for key, value in config.items() if "mtp" in key or "nextn" in key]
    assert counts and not any(counts) and load_stock(out).config.num_nextn_predict_layers == 0


def refusal(source, data, capsys):
    with mock.patch.object(pruner, "prepare", side_effect=AssertionError("The work has started.")):
        assert main(prune_line(source, data, "--keep", 4)) == 1
    return capsys.readouterr().err


def test_unused_experts_of_no_known_kind_are_refused(data, tmp_path, capsys):
    with_tensors(write_model("mixtral", tmp_path), {"draft.experts.0.weight": torch.ones(2)})
    assert "its files have draft.experts.0.weight" in refusal(tmp_path, data, capsys)


def test_a_dense_model_is_refused(data, tmp_path, capsys):
    said = refusal(write_model("llama", tmp_path), data, capsys)
    assert "(model type llama) cannot be pruned: it has no MoE layer" in said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights, index: (weights, torch.arange(2).expand_as(index)), "picks experts by their numbers"),
        (lambda weights, index: (weights * (1 + index), index), "depends on the experts' numbers"),
    ],
    ids=["fixed choices", "a scale that is in no tensor"],
)
def test_a_family_is_not_trusted_for_its_name(change, message, data, tmp_path, capsys):
    router = modeling_glm4_moe.Glm4MoeTopkRouter
    forward = router.forward

    def changed(self, hidden):
        logits, *choices = forward(self, hidden)
        return logits, *change(*choices)

    with mock.patch.object(router, "forward", changed):
        assert message in refusal(write_model("glm4_moe", tmp_path), data, capsys)


def test_a_trial_that_cannot_run_grants_nothing(data, tmp_path, capsys):
    with mock.patch.object(trials, "small_twin", side_effect=RuntimeError("no twin")):
        said = refusal(write_model("mixtral", tmp_path), data, capsys)
    assert "cannot be pruned: its trial fails (RuntimeError('no twin'))" in said
