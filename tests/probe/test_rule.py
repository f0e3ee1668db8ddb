"""A trial that cannot run never grants the faster or looser way."""

from unittest import mock

import pytest
import torch
from torch import nn

import reference
import sennit
from families import ragged_batch, tiny_model
from packed import packed_batch
from sennit.core.weights import list_weights, skeleton_of
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.tensor.plan import plan_splits
from sennit.probe import documents, padding
from sennit.probe.losses import token_loss_adds_up
from sennit.probe.rope import length_dependent_ropes
from sennit.probe.rule import Unfit, attempt
from sennit.probe.usage import tables_read_directly


def crash(*_, **__):
    raise RuntimeError("planted")


def deny():
    raise Unfit("it differs")


def test_only_a_trial_that_returns_is_a_yes():
    passed, denied, crashed = attempt(lambda: 0), attempt(deny), attempt(crash)
    assert passed and passed.evidence == 0 and not passed.crashed
    assert not denied and not denied.crashed and denied.reason == "it differs"
    assert not crashed and crashed.crashed and "planted" in crashed.reason
    with pytest.raises(sennit.ModelError, match=r"No way \(RuntimeError: planted\)\. Do otherwise"):
        crashed.require("No way", "Do otherwise.")


def loss_and_columns():
    """Of a batch whose rows are mostly padding."""
    model, seen = tiny_model("mixtral", num_hidden_layers=1), []
    engine = sennit.parallelize(model, reference.sgd(model))
    model.model.layers[0].register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].shape[1]))
    batch = {key: torch.nn.functional.pad(value, (0, 20)) for key, value in ragged_batch(2, 5).items()}
    batch["labels"][:, 5:] = -100
    return engine.step(batch).loss, seen


def test_padding_is_skipped_only_after_a_trial(caplog):
    loss, columns = loss_and_columns()
    with mock.patch.object(padding, "small_twin", crash):
        untried_loss, untried_columns = loss_and_columns()
    assert (columns, untried_columns) == ([8], [25]) and untried_loss == pytest.approx(loss, rel=1e-5)
    assert "padded on the right" not in caplog.text


def test_packed_rows_are_refused_if_no_trial_shows_that_documents_stay_apart():
    model = tiny_model("llama")
    engine = sennit.parallelize(model, reference.sgd(model))
    with (
        mock.patch.object(documents, "small_twin", crash),
        mock.patch.object(documents, "_twins", {}),
        pytest.raises(sennit.DataError, match=r"might leak.*planted"),
    ):
        engine.step(packed_batch((4, 5)))


def test_a_rope_that_cannot_be_tried_counts_as_following_the_length():
    model = tiny_model("llama")
    assert not length_dependent_ropes(model)
    model.model.rotary_emb.register_forward_hook(crash)
    assert Blueprint(model, Options()).length_dependent_ropes == [model.model.rotary_emb]


def test_no_module_is_split_if_the_run_that_shows_its_uses_ends_early():
    model = tiny_model("llama")
    assert plan_splits(model, 2, None).split
    model.model.norm.register_forward_hook(crash)
    splits = plan_splits(model, 2, None)
    assert not splits.split and all("planted" in reason for reason in splits.replicated.values())


class LossThatCannotBeTried(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4)

    def forward(self, input_ids, labels=None):
        hidden = self.table(input_ids)
        return hidden if labels is None else crash() + (hidden @ self.table.weight.T).sum()


def test_a_table_stays_whole_if_the_loss_that_may_read_it_does_not_run():
    model = LossThatCannotBeTried()
    assert tables_read_directly(skeleton_of(model), [weights := list_weights(model)]).keys() == set(weights)


def test_a_batch_is_not_cut_if_the_loss_fails_on_all_its_rows_together():
    def loss(log_probs, batch):
        return log_probs.sum() if len(log_probs) == 1 else crash()

    assert token_loss_adds_up(lambda log_probs, _: log_probs.sum(), ragged_batch(3, 5), 1, 0, torch.device("cpu"))
    assert token_loss_adds_up(loss, ragged_batch(3, 5), 1, 0, torch.device("cpu")) is False
