"""A checkpoint refers to frozen weights that came from files, and holds only what has trained."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
import sennit
from checkpoint_cases import adam
from families import awkward_batches, force_routing, tiny_model
from harness import on_ranks
from runs import weights
from sennit.files.export import export_checkpoint
from sennit.model.lora import add_lora

BATCHES = awkward_batches()
FIXTURE = Path(__file__).parents[1] / "fixtures/format-2"


@pytest.fixture
def base(tmp_path):
    tiny_model("mixtral", intermediate_size=256).bfloat16().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def adapted(model, **options):
    torch.manual_seed(0)
    model = add_lora(force_routing(model, [0, 1]) if "rebalance_every" in options else model, 1)
    return sennit.parallelize(model, adam(model), **options)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.distcp"))


def save_and_resume(base, folder, options):
    unbroken = adapted(sennit.open_model(base), **options)
    unbroken.step(BATCHES[0])
    unbroken.save(folder / "checkpoints")
    unbroken.export(folder / "merged", merge=True)
    saved, resumed = unbroken.full_parameters(), adapted(sennit.open_model(base), **options)
    resumed.load(folder / "checkpoints")
    assert [resumed.step(batch) for batch in BATCHES] == [unbroken.step(batch) for batch in BATCHES]
    reference.assert_equal_tensors(resumed.full_parameters(), unbroken.full_parameters(), tolerance=0)
    return saved


@pytest.mark.parametrize("quantize", ["nf4", None])
@pytest.mark.sweep(2)
def test_it_is_small_resumes_exactly_and_exports(quantize, base, tmp_path):
    options = {"ep": 2, "tp": 2, "zero": 3, "rebalance_every": 1, "precision": "bf16", "quantize": quantize}
    saved = on_ranks(save_and_resume, 4, base, tmp_path, options)[0]
    assert not any(b"embed_tokens" in path.read_bytes() for path in tmp_path.glob("checkpoints/*/.metadata"))
    export_checkpoint(tmp_path / "checkpoints", tmp_path / "again", merge=True)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "merged"), rtol=0, atol=0)
    # A model that has other values, and no files, gets the base's.
    moved = shutil.copytree(base, tmp_path / "moved")
    for model in (sennit.open_model(moved), tiny_model("mixtral", intermediate_size=256)):
        engine = adapted(model, quantize=quantize)
        engine.load(tmp_path / "checkpoints")
        reference.assert_equal_tensors(engine.full_parameters(), saved, tolerance=0)


def test_a_changed_or_missing_base_is_a_clear_error(base, tmp_path):
    path = adapted(sennit.open_model(base)).save(tmp_path / "checkpoints")
    assert size(path) < (base / "model.safetensors").stat().st_size / 4
    with pytest.raises(sennit.ModelError, match="in floats, and here it is in int8"):
        adapted(sennit.open_model(base), quantize="int8").load(path)
    tensors = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    tensors["model.layers.1.block_sparse_moe.experts.5.w2.weight"].view(torch.int16)[7, 9] ^= 1
    save_file(tensors, base / "model.safetensors")
    export = partial(export_checkpoint, path, tmp_path / "out", merge=True)
    for use in (partial(adapted(sennit.open_model(base)).load, path), export):
        with pytest.raises(sennit.ModelError, match=r"another base: its frozen model.layers.1.mlp.experts.down_proj"):
            use()
    shutil.rmtree(base)
    with pytest.raises(sennit.ModelError, match="refers to the frozen weights of .*base, which cannot be opened"):
        export()
    export_checkpoint(path, tmp_path / "adapter")
    assert weights(tmp_path / "adapter")


def test_a_frozen_weight_that_a_script_has_changed_is_kept(base, tmp_path):
    engine, again = (adapted(sennit.open_model(base)) for _ in range(2))
    engine.model.model.norm.weight.data[3] += 1
    again.load(engine.save(tmp_path / "checkpoints"))
    reference.assert_equal_tensors(again.full_parameters(), engine.full_parameters(), tolerance=0)


def test_a_loaded_models_packed_experts_are_kept_packed(tmp_path):
    engine, again = (adapted(tiny_model("mixtral", initializer_range=each), quantize="nf4") for each in (0.1, 0.2))
    again.load(engine.save(tmp_path / "checkpoints"))
    reference.assert_equal_tensors(again.full_parameters(), engine.full_parameters(), tolerance=0)
    engine.export(tmp_path / "merged", merge=True)
    export_checkpoint(tmp_path / "checkpoints", tmp_path / "again", merge=True)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "merged"), rtol=0, atol=0)


def fixture_engine(folder):
    """One layer's experts are in the checkpoint, packed. The other frozen weights are in the base."""
    model = sennit.open_model(folder / "base").requires_grad_(False)
    model.model.layers[1].mlp.experts.down_proj = torch.nn.Parameter(torch.randn(2, 8, 8), requires_grad=False)
    model.model.norm.requires_grad_()
    return sennit.parallelize(model, sennit.optim.LeanAdamW(model.parameters(), lr=0.1), quantize="nf4")


def test_format_2_still_opens():
    engine = fixture_engine(FIXTURE)
    expected = engine.load(FIXTURE / "checkpoints")["losses"]
    assert json.loads(next(FIXTURE.glob("checkpoints/*/manifest.json")).read_text())["format"] == 2
    assert [engine.step(BATCHES[0]).loss for _ in expected] == pytest.approx(expected, rel=1e-5)
