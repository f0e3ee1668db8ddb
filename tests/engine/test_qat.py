"""`qat` equals the stock model whose weights are rounded, with gradients that go straight through."""

import json

import pytest
import torch

import reference
import sennit
from families import ragged_batch
from harness import on_ranks
from quantized_models import load, write_model
from runs import column, run_on_stand_in
from sennit.cli import main
from sennit.model.lora import add_lora

BATCH = ragged_batch(4, 12)
LAYOUTS = [
    ("qwen3_moe", "fp8", {"tp": 2}),
    ("mixtral", "int4", {"ep": 2}),
    ("gpt_oss", "mxfp4", {"zero": 3}),
    ("granitemoe", "fp8", {"pp": 2, "schedule": "zero-bubble"}),
    ("qwen3_moe", "mxfp4", {"cp": 2, "ep": 2, "offload": ["weights", "optimizer"]}),
    ("llama", "fp8", {"zero": 0}),
]


def train(source, out, has_adapter, options):
    """The loss and gradients at the weights that are exported, which a step has moved off the format's numbers."""
    model = add_lora(sennit.open_model(source), 2) if has_adapter else sennit.open_model(source)
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1), balance="none", **options)
    engine.step(BATCH)
    engine.export(out / "rounded", "fp32")
    engine.export(out / "quantized", "quantized")
    engine.save(out / "checkpoints")
    loss = engine.forward_backward(BATCH).loss
    return loss, engine.full_gradients(), engine.full_parameters()


def stock_loss_and_gradients(folder):
    model = load(folder, torch.float32).train()
    loss = model(**BATCH).loss
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(("family", "qat", "layout"), LAYOUTS, ids=str)
@pytest.mark.sweep(2)
def test_a_full_tune_has_the_exports_loss_and_gradients(family, qat, layout, tmp_path):
    write_model(family, tmp_path / "source")
    loss, gradients, masters = on_ranks(train, 2, tmp_path / "source", tmp_path, False, {"qat": qat, **layout})[0]
    expected_loss, expected = stock_loss_and_gradients(tmp_path / "rounded")
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_equal_tensors(gradients, expected)

    rounded, quantized = (dict(load(tmp_path / name).named_parameters()) for name in ("rounded", "quantized"))
    torch.testing.assert_close(quantized, rounded, rtol=0, atol=0)
    assert max((masters[name] - each).norm() / each.norm() for name, each in rounded.items()) > 0.02


@pytest.mark.parametrize(("family", "qat", "layout"), LAYOUTS[:3], ids=str)
def test_adapters_on_a_quantized_source_are_merged_before_rounding(family, qat, layout, tmp_path):
    write_model(family, tmp_path / "plain")
    sennit.parallelize(sennit.open_model(tmp_path / "plain"), None).export(tmp_path / "source", qat)
    loss, gradients, values = on_ranks(train, 2, tmp_path / "source", tmp_path, True, {"qat": "source", **layout})[0]
    expected_loss, by_weight = stock_loss_and_gradients(tmp_path / "rounded")
    assert loss == pytest.approx(expected_loss, rel=1e-5)

    # Stock peft's merged weights, given the gradients of the rounded ones.
    adapted = add_lora(load(tmp_path / "plain", torch.float32), 2)
    adapted.load_state_dict({name: value for name, value in values.items() if "lora_" in name}, strict=False)
    for path, layer in adapted.base_model.model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            name = f"{path.removesuffix('.base_layer')}.{getattr(layer, 'parameter_name', 'weight')}"
            layer.get_delta_weight("default").backward(by_weight[name])
    expected = {name: each.grad for name, each in adapted.named_parameters() if each.requires_grad}
    reference.assert_equal_tensors(gradients, expected)

    assert main(["export", str(tmp_path / "checkpoints"), str(tmp_path / "again"), "--dtype", "quantized"]) == 0
    rounded, *quantized = (dict(load(tmp_path / it).named_parameters()) for it in ("rounded", "quantized", "again"))
    torch.testing.assert_close(quantized, [rounded] * 2, rtol=0, atol=0)


def command(folder, *flags, steps=3, out="run"):
    rows = [json.dumps({"text": f"{number} knots and a fair wind."}) for number in range(12)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    line = ["train", str(folder / "source"), str(folder / "rows.jsonl"), f"--out={folder}/{out}", f"--steps={steps}"]
    return [*line, f"--cache-dir={folder}/cache", "--batch=2", "--seq-len=32", "--lr=1e-2", *flags]


def test_train_turns_it_on_for_a_quantized_export_and_resumes_with_it(tmp_path):
    write_model("mixtral", tmp_path / "source")
    assert main(command(tmp_path, "--export-dtype=int4", "--lora-rank=2")) == 0
    assert 'qat = "int4"' in (tmp_path / "run/options.toml").read_text()
    assert load(tmp_path / "run/model").config.model_type == "mixtral"
    assert main(command(tmp_path, "--lora-rank=2", steps=4)) == 0
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_on_the_cuda_path_it_adds_no_host_synchronization(tmp_path):
    write_model("qwen3_moe", tmp_path / "source")
    waits = []
    for flag in ("--qat=fp8", "--recompute"):
        line = command(tmp_path, "--lora-rank=2", flag, out=flag)
        waits.append(on_ranks(run_on_stand_in, 1, line)[0][1][-1])
    assert len(waits[0]) == len(waits[1])


def lay_out(source, options):
    model = sennit.open_model(source)
    sennit.parallelize(model, reference.sgd(model), **options)


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    write_model("qwen3_moe", tmp_path)
    with pytest.raises(sennit.SennitError, match="tp=4 would cut"):
        on_ranks(lay_out, 4, tmp_path, {"qat": "fp8", "tp": 4})
    with pytest.raises(sennit.ModelError, match="no format of its own"):
        lay_out(tmp_path, {"qat": "source"})
    with pytest.raises(sennit.OptionError, match="without qat"):
        sennit.verify(tmp_path, nproc=1, qat="fp8")
