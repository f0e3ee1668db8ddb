"""Log-probabilities, losses on them, and distillation, against the unmodified model in one process."""

import logging
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from families import BALANCED, MOE, deep, ragged_batch, tiny_model
from harness import on_ranks
from parity import SCHEDULES, TOLERANCE, record
from sennit.core.layout import divisors
from sennit.losses.preference import PreferenceLoss, count_pairs
from sennit.model.lora import add_lora
from stand_in import StandIn

DPO = {"token_loss_fn": PreferenceLoss(0.5), "count_fn": count_pairs, "rows_together": 2}


def pairs(count, length, seed):
    batch = ragged_batch(2 * count, length, seed)
    batch["labels"][:, :1] = -100
    return batch | {"reference_log_probs": -4.0 * (batch["labels"] != -100).sum(1)}


BATCHES = [pairs(3, 11, 1), pairs(1, 18, 2)]


def stock_outputs(model, batch):
    output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
    picked = output.logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    return output, F.pad(picked, (1, 0)) * (batch["labels"] != -100)


def backward(model, batch, teacher=None):
    """DPO, or with a teacher the KL divergence. A balance term is that of each pair."""
    total = balance = 0.0
    for start in range(0, len(batch["input_ids"]), 2):
        rows = {key: value[start : start + 2] for key, value in batch.items()}
        output, log_probs = stock_outputs(model, rows)
        chosen, rejected = log_probs.sum(1) - rows["reference_log_probs"]
        loss = -F.logsigmoid(0.5 * (chosen - rejected)) / (len(batch["input_ids"]) / 2)
        if teacher:
            theirs, ours = (
                stock_outputs(teacher, rows)[0].logits.detach().log_softmax(-1),
                output.logits.log_softmax(-1),
            )
            divergences = (theirs.exp() * (theirs - ours)).sum(-1)[:, :-1]
            loss = divergences[rows["labels"][:, 1:] != -100].sum() / (batch["labels"] != -100).sum()
        term = torch.zeros(()) if getattr(output, "aux_loss", None) is None else output.aux_loss
        term = term * rows["attention_mask"].sum() / batch["attention_mask"].sum()
        (loss + BALANCED["router_aux_loss_coef"] * term).backward()
        total, balance = total + loss.item(), balance + term.item()
    return total, balance


def adapted(make):
    model = add_lora(make(), 4)
    for layer in (each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
        torch.nn.init.normal_(layer.lora_B["default"].weight, std=0.1)
    return model


def train_both(make, make_teacher, options):
    model, student = make(), make()
    engine = sennit.parallelize(model, reference.sgd(model), **DPO, **options)
    log_probs, report = engine.log_probs(BATCHES[0]), engine.evaluate(BATCHES[0])
    teacher = sennit.parallelize(make_teacher(), None, **options | {"ep": 1})
    distilled = sennit.parallelize(student, reference.sgd(student), teacher=teacher, rows_together=2, **options)
    return log_probs, report.sums, record(engine, BATCHES), record(distilled, BATCHES)


def on_stand_in(function, *arguments):
    with StandIn():
        return function(*arguments)


def assert_equal(make, ranks, options, stand_in=False, bounds=()):
    make_teacher = partial(tiny_model, "gemma2", num_hidden_layers=4, hidden_size=48)
    run = partial(on_stand_in, train_both) if stand_in else train_both
    log_probs, sums, *steps = on_ranks(run, ranks, make, make_teacher, options)[-1]
    expected = stock_outputs(make(), BATCHES[0])[1].detach()
    reference.assert_equal_tensors({"": log_probs}, {"": expected}, *bounds)
    margins = 0.5 * (expected.sum(1) - BATCHES[0]["reference_log_probs"]).view(-1, 2).diff().neg()
    totals = margins.sum().item(), (margins > 0).sum().item()
    assert bounds or (sums["margin"], sums["accuracy"]) == pytest.approx(totals, abs=1e-3)
    for got, teacher in zip(steps, (None, make_teacher()), strict=True):
        alone = reference.train(model := make(), reference.sgd(model), BATCHES, run=backward, teacher=teacher)
        reference.assert_equal_steps(got[: 1 if bounds else None], alone[: 1 if bounds else None], *bounds)


@st.composite
def layouts(draw):
    pp, tp, cp, dp = draw(st.sampled_from([(2, 1, 1, 2), (2, 2, 2, 1), (1, 2, 2, 2), (2, 1, 2, 2), (1, 1, 1, 3)]))
    options = {"pp": pp, "tp": tp, "cp": cp, "ep": draw(st.sampled_from(divisors(tp * cp * dp)[::-1]))}
    options |= {"zero": draw(st.integers(0, 3)), "schedule": draw(st.sampled_from(SCHEDULES))}
    make = deep(draw(st.sampled_from(list(MOE))), 4, tie_word_embeddings=draw(st.booleans()))
    return partial(adapted, make) if draw(st.booleans()) else make, pp * tp * cp * dp, options | {"recompute": dp > 1}


@pytest.mark.parametrize("examples", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_drawn_layouts(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(lambda drawn: assert_equal(*drawn)))()


def test_a_shared_vocabulary_and_shared_rows():
    assert_equal(partial(adapted, deep("granitemoe", 2)), 4, {"tp": 2, "cp": 2, "ep": 4, "zero": 3})


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_on_the_cuda_path(precision):
    bounds = (TOLERANCE["bf16"] * 2, 0.1) if precision == "bf16" else ()
    assert_equal(deep("llama", 2), 2, {"precision": precision, "micro_batch": 2}, stand_in=True, bounds=bounds)


def test_without_adapters_the_log_probabilities_are_the_base_models():
    model, base = adapted(partial(tiny_model, "mixtral")), tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model))
    own, expected = engine.log_probs(BATCHES[0]), stock_outputs(base, BATCHES[0])[1]
    torch.testing.assert_close(engine.log_probs(BATCHES[0], adapters=False), expected, rtol=1e-4, atol=1e-5)
    assert torch.equal(engine.log_probs(BATCHES[0]), own) and not own.allclose(expected, atol=1e-2)
    with pytest.raises(sennit.OptionError, match="trains too"):
        sennit.parallelize(base, reference.sgd(base)).log_probs(BATCHES[0], adapters=False)


def test_mistakes_are_named():
    frozen, model = sennit.parallelize(tiny_model("llama", vocab_size=70), None), tiny_model("mixtral")
    with pytest.raises(sennit.OptionError, match="no optimizer"):
        frozen.step(BATCHES[0])
    for keywords, message in (
        ({"teacher": frozen}, "vocabulary of 70"),
        (DPO | {"loss_fn": print}, "Pass one"),
        (DPO | {"micro_batch": 3}, "multiple of 2"),
    ):
        with pytest.raises(sennit.SennitError, match=message):
            sennit.parallelize(model, reference.sgd(model), **keywords)
    with pytest.raises(sennit.DataError, match="has 3 rows"):
        sennit.parallelize(model, reference.sgd(model), **DPO).step(ragged_batch(3, 5))


def on_pairs(output, _):
    scores = output.logits.mean((1, 2))
    return F.softplus(scores[0::2][: len(scores) // 2] - scores[1::2]).sum()


def by_row(output, _):
    return output.logits.mean((1, 2)).sum()


def warnings_and_losses():
    found = []
    for loss_fn, options in ((on_pairs, {}), (on_pairs, {"rows_together": 2}), (by_row, {})):
        model, messages, handler = tiny_model("mixtral"), [], logging.Handler()
        handler.emit = lambda record, messages=messages: messages.append(record.getMessage())
        logging.getLogger("sennit").handlers = [handler]
        engine = sennit.parallelize(model, reference.sgd(model), pp=2, loss_fn=loss_fn, **options)
        found.append(([engine.step(ragged_batch(4, 6)).loss for _ in range(2)][0], messages))
    return found


def test_a_loss_on_pairs_warns_once_when_a_layout_parts_them():
    (_, (warning,)), (kept, none), (_, none_either) = on_ranks(warnings_and_losses, 2)[0]
    assert "rows_together" in warning and "micro_batch" in warning and none == none_either == []
    batch = ragged_batch(4, 6)
    expected = on_pairs(tiny_model("mixtral")(**batch), batch) / (batch["labels"][:, 1:] != -100).sum()
    assert kept == pytest.approx(expected.item(), rel=1e-5)


def test_a_loss_function_gets_the_router_logits_and_a_loss_without_their_term():
    model, batch, seen = tiny_model("mixtral", **BALANCED), ragged_batch(1, 6), []
    expected = model(**batch)
    sennit.parallelize(model, reference.sgd(model), loss_fn=lambda out, _: seen.append(out) or out.loss).step(batch)
    torch.testing.assert_close(seen[-1].router_logits, expected.router_logits)
    torch.testing.assert_close(seen[-1].loss, expected.loss - 0.5 * expected.aux_loss)


@pytest.mark.slow
def test_verify_takes_a_token_loss():
    assert sennit.verify(tiny_model("qwen3_moe"), BATCHES[0], nproc=2, pp=2, **DPO)
