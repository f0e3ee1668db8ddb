"""Checkpoints and exports, from the GPUs of one layout into those of another."""

import pytest
import torch
from gpu_ranks import RANKS, on_gpus

import sennit
from families import ragged_batch, tiny_model
from reference import assert_equal_tensors

pytestmark = pytest.mark.gpu


def start(folder, **options):
    model = sennit.open_model(folder / "model")
    # A large eps keeps AdamW from magnifying gradients that are rounding noise.
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3), **options)
    assert engine.device.type == "cuda"
    return engine


def save_load_and_export(folder, background):
    first = start(folder, ep=RANKS, zero=3)
    first.step(ragged_batch(9, 8, seed=1))
    saved = first.full_parameters()
    first.save(folder / "checkpoints", background=background, extra={"epoch": 3})
    first.step(ragged_batch(9, 8, seed=2))
    first.wait_for_save()
    expected = first.full_parameters()
    for options in [{"zero": 1}, *[{"tp": 2}, {"pp": 2}] * (RANKS % 2 == 0)]:
        second = start(folder, **options)
        assert second.load(folder / "checkpoints") == {"epoch": 3}
        assert_equal_tensors(second.full_parameters(), saved, tolerance=0)
        second.step(ragged_batch(9, 8, seed=2))
        assert_equal_tensors(second.full_parameters(), expected)
    first.export(folder / "exported")
    return expected


@pytest.mark.parametrize("background", [False, True])
def test_another_layout_goes_on_from_a_checkpoint(tmp_path, background):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path / "model")
    expected = on_gpus(save_load_and_export, tmp_path, background)[0]
    exported = type(model).from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(dict(exported.named_parameters()), expected, rtol=0, atol=0)
