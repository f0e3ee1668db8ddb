"""The embedding and the head, split by vocabulary, against one process."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import reference
import sennit
from families import COMMON, VOCABULARY, awkward_batches, ragged_batch, randomise, tiny_model
from harness import on_ranks
from parity import assert_parity, record

TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "overrides", "ranks", "options"),
    [
        ("llama", {"pad_token_id": 40}, 2, {"tp": 2}),
        ("llama", TIED, 4, {"tp": 4, "clip": 0.5}),
        ("granitemoe", TIED, 2, {"tp": 2, "micro_batch": 2}),
        ("gemma2", TIED | {"pad_token_id": 7}, 4, {"tp": 2, "zero": 3}),
    ],
)
@pytest.mark.sweep(2)
def test_equals_one_process(family, overrides, ranks, options):
    assert_parity(partial(tiny_model, family, **overrides), ranks, **options)


def bert(words=VOCABULARY):
    torch.manual_seed(0)
    settings = COMMON | TIED | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "vocab_size": words}
    return randomise(transformers.BertForMaskedLM(transformers.BertConfig(**settings)))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny_model("llama")

    def forward(self, input_ids, attention_mask, labels):
        logits = self.inner(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Smoothing(Wrapper):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.inner(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)


class Reading(Wrapper):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask, labels) + self.inner.lm_head.weight[50].square().sum()


def own_loss(model, batch):
    output = model(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss.item(), 0.0


def rows_held(model):
    stock = getattr(model, "inner", model)
    return len(stock.get_input_embeddings().weight), len(stock.get_output_embeddings().weight)


def train_on_own_loss(make_model, batches):
    model = make_model()
    return record(sennit.parallelize(model, reference.sgd(model), tp=2), batches), rows_held(model)


@pytest.mark.parametrize(
    ("make_model", "rows"),
    [(bert, (30, 30)), (Wrapper, (30, 30)), (Smoothing, (30, 30)), (Reading, (30, VOCABULARY))],
)
@pytest.mark.sweep(2)
def test_other_models(make_model, rows):
    model, batches = make_model(), awkward_batches()
    (steps, held), _ = on_ranks(train_on_own_loss, 2, make_model, batches)
    reference.assert_equal_steps(steps, reference.train(model, reference.sgd(model), batches, run=own_loss))
    assert held == rows


def train_on_three_words():
    model, expected = bert(3), bert(3)
    batch = ragged_batch(3, 6)
    batch["input_ids"] = batch["labels"] = batch["input_ids"] % 3
    steps = record(sennit.parallelize(model, reference.sgd(model), tp=4), [batch])
    reference.assert_equal_steps(steps, reference.train(expected, reference.sgd(expected), [batch], run=own_loss))
    return rows_held(model)


def test_fewer_words_than_ranks_stay_whole():
    assert on_ranks(train_on_three_words, 4) == [(3, 3)] * 4


def next_token_loss(output, batch):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")


def use_whole_logits(folder):
    model, expected, batches = tiny_model("gemma2", **TIED), tiny_model("gemma2", **TIED), awkward_batches()
    engine = sennit.parallelize(model, reference.sgd(model), tp=2, loss_fn=next_token_loss)
    reference.assert_equal_steps(record(engine, batches), reference.train(expected, reference.sgd(expected), batches))
    inputs = {"input_ids": batches[0]["input_ids"]}
    reference.assert_equal_tensors({"logits": engine.predict(inputs)}, {"logits": expected(**inputs).logits})
    engine.export(folder)
    return engine.full_parameters()


def test_loss_fn_predict_and_export_see_the_whole_vocabulary(tmp_path):
    trained, _ = on_ranks(use_whole_logits, 2, tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    reference.assert_equal_tensors(dict(exported.named_parameters()), trained, tolerance=0)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor and not leaf.is_meta]
        self.elements = max([self.elements, *sizes])
        return result


def largest_tensor(family, tp):
    model, batch = tiny_model(family, vocab_size=20_000), ragged_batch(32, 32)
    engine = sennit.parallelize(model, reference.sgd(model), tp=tp)
    with Largest() as largest:
        engine.forward_backward(batch)
        engine.evaluate(batch)
    return largest.elements


@pytest.mark.parametrize(("family", "tp"), [("granitemoe", 1), ("gemma2", 2)])
def test_whole_logits_are_never_made(family, tp):
    assert max(on_ranks(largest_tensor, tp, family, tp)) <= 32 * 32 * 20_000 / 4 / tp


def low_precision_step(precision):
    model = tiny_model("gemma2", **TIED)
    return record(sennit.parallelize(model, reference.sgd(model), tp=2, precision=precision), [ragged_batch(8, 12)])


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 1e-2)])
def test_low_precision_is_close_and_the_same_on_each_rank(precision, tolerance):
    model = tiny_model("gemma2", **TIED)
    first, second = on_ranks(low_precision_step, 2, precision)
    reference.assert_equal_steps(first, reference.train(model, reference.sgd(model), [ragged_batch(8, 12)]), tolerance)
    reference.assert_equal_steps(second, first, tolerance=0)
