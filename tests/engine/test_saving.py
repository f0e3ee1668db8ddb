"""After `parallelize`, the usual ways of saving a model give the trained one, or an error that names `export`."""

import copy
from unittest import mock

import peft
import pytest
import torch

import reference
import sennit
from families import ragged_batch, tiny_model
from harness import on_ranks
from runs import weights


def trained(has_adapter, options):
    model = inner = tiny_model("mixtral")
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    engine.step(ragged_batch(4, 8))
    return model, inner, engine


def save_in_each_way(folder, has_adapter, options):
    model, inner, engine = trained(has_adapter, options)
    engine.export(folder / "exported")
    model.save_pretrained(folder / "saved")
    ways = [model.state_dict, engine.model.state_dict, lambda: copy.deepcopy(model)]
    ways.append(lambda: torch.save(model, folder / "pickled"))
    if has_adapter:
        ways += [model.merge_and_unload, lambda: inner.save_pretrained(folder / "inner")]
        ways.append(lambda: peft.get_peft_model_state_dict(model))
    for way in ways:
        with pytest.raises(sennit.ModelError, match="export"):
            way()


@pytest.mark.parametrize(
    ("ranks", "has_adapter", "options"),
    [(1, True, {}), (2, True, {"ep": 2}), (2, False, {"ep": 2}), (2, False, {"zero": 3}), (2, False, {"pp": 2})],
    ids=str,
)
def test_save_pretrained_exports_and_the_other_ways_name_export(ranks, has_adapter, options, tmp_path):
    on_ranks(save_in_each_way, ranks, tmp_path, has_adapter, options)
    saved = weights(tmp_path / "saved")
    reference.assert_equal_tensors(saved, weights(tmp_path / "exported"), tolerance=0)
    assert saved and all(tensor.any() for tensor in saved.values())


def save_on_rank_0(folder):
    model, _, engine = trained(False, {"ep": 2})
    if torch.distributed.get_rank() == 0:
        waits_briefly = mock.patch("sennit.engine.saving.SECONDS_FOR_ALL_RANKS", 0.5)
        with waits_briefly, pytest.raises(sennit.ModelError, match=r"only some ranks.*export"):
            model.save_pretrained(folder / "alone")
    engine.step(ragged_batch(4, 8))
    model.save_pretrained(folder / "together")


def test_a_save_on_one_rank_alone_does_not_hang(tmp_path):
    on_ranks(save_on_rank_0, 2, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["together"]


def test_a_model_that_is_whole_gives_its_trained_weights():
    model, _, _ = trained(False, {})
    expected = tiny_model("mixtral")
    reference.train(expected, reference.sgd(expected), [ragged_batch(4, 8)])
    reference.assert_equal_tensors(model.state_dict(), expected.state_dict())
