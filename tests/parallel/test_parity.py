"""The promise, for expert parallelism and ZeRO: stock models train as they do in one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import reference
import sennit
from families import BALANCED, DENSE, MOE, WITH_BALANCE_LOSS, awkward_batches, ragged_batch, tiny_model
from harness import on_ranks
from parity import assert_parity, record, train_reference

# Ranks and ep: alone, experts unreplicated, an uneven split, and experts with replicas.
LAYOUTS = [(1, 1), (2, 2), (3, 3), (4, 2)]


def family_model(family, **overrides):
    return partial(tiny_model, family, **(BALANCED if family in WITH_BALANCE_LOSS else {}) | overrides)


def each_stage(make_model, ep):
    steps = []
    for zero in range(4):
        model = make_model()
        engine = sennit.parallelize(model, reference.sgd(model), ep=ep, zero=zero, micro_batch=2, clip=0.5)
        steps.append(record(engine, awkward_batches()))
    return steps


@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
@pytest.mark.parametrize("family", MOE)
@pytest.mark.sweep(27)
def test_each_zero_stage_equals_one_process(family, ranks, ep):
    expected = train_reference(family_model(family), awkward_batches(), {"micro_batch": 2, "clip": 0.5})
    assert expected[0].grad_norm > 0.5, "clipping must bite"
    for stages in on_ranks(each_stage, ranks, family_model(family), ep):
        for steps in stages:
            reference.assert_equal_steps(steps, expected)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("family", MOE)
@pytest.mark.sweep(3)
def test_defaults(family, balanced):
    assert_parity(family_model(family) if balanced else partial(tiny_model, family), 2 + balanced, ep=2 - balanced)


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("family", DENSE)
@pytest.mark.sweep(3)
def test_dense_models_with_tied_weights(family, zero):
    assert_parity(partial(tiny_model, family, tie_word_embeddings=True), 3, zero=zero, micro_batch=1, clip=0.5)


@pytest.mark.parametrize(("zero", "ranks", "ep"), [(0, 2, 1), (1, 2, 2), (2, 4, 4), (3, 4, 2), (3, 3, 1)])
@pytest.mark.sweep(6)
def test_recomputation_keeps_the_balance_gradient(zero, ranks, ep):
    steps = assert_parity(family_model("mixtral"), ranks, ep=ep, zero=zero, recompute=True)
    without = train_reference(family_model("mixtral"), awkward_batches(), {"balance": "none"})
    router = "model.layers.0.mlp.gate.weight"
    assert (steps[0].gradients[router] - without[0].gradients[router]).norm() > 1e-3


def reentrant_mixtral():
    model = family_model("mixtral")()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def test_transformers_own_checkpointing_keeps_the_balance_gradient():
    from parity import train_engine

    steps = on_ranks(train_engine, 2, reentrant_mixtral, awkward_batches(), {"ep": 2})[0]
    reference.assert_equal_steps(steps, train_reference(family_model("mixtral"), awkward_batches(), {}))


def test_balance_none_leaves_the_term_out():
    assert assert_parity(family_model("qwen3_moe"), 2, ep=2, balance="none")[0].aux_loss == 0


@pytest.mark.parametrize(("ranks", "ep", "zero"), [(4, 4, 1), (4, 4, 3), (4, 2, 2)])
@pytest.mark.sweep(3)
def test_more_ranks_than_experts(ranks, ep, zero):
    experts = ep - 1
    model = family_model("gpt_oss", num_local_experts=experts, num_experts_per_tok=min(2, experts))
    assert_parity(model, ranks, ep=ep, zero=zero)


def partly_frozen():
    model = tiny_model("qwen2_moe")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("layers.1" in name and "down_proj" not in name)
    return model


@pytest.mark.parametrize(("ranks", "zero"), [(2, 1), (4, 2), (4, 3)])
@pytest.mark.sweep(2)
def test_frozen_weights(ranks, zero):
    assert_parity(partly_frozen, ranks, ep=2, zero=zero, micro_batch=1)


def rank_batch(rank, step):
    return ragged_batch(rank + 1, 5 + 2 * rank, seed=10 * step + rank)


def hand_written_loop(make_model, options):
    model = make_model()
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    steps = []
    for step in range(3):
        for part in (0, 5):
            engine.backward(engine(**rank_batch(engine.data_rank, step + part)).loss)
        gradients, report = engine.full_gradients(), engine.update()
        steps.append(reference.Step(report.loss, 0, gradients, report.grad_norm, engine.full_parameters()))
    return steps


def mean_over_ranks(model, step, ranks):
    loss = sum(model(**rank_batch(rank, step + part)).loss for rank in range(ranks) for part in (0, 5)) / ranks
    loss.backward()
    return loss.item(), 0


@pytest.mark.parametrize(("place", "family"), list(enumerate(MOE)))
@pytest.mark.sweep(3)
def test_hand_written_loop_averages_over_ranks(place, family):
    (ranks, ep), model = LAYOUTS[(place + place // 4 + 1) % 4], family_model(family)()
    steps = on_ranks(hand_written_loop, ranks, family_model(family), {"ep": ep, "zero": place % 4, "clip": 0.5})[0]
    expected = reference.train(model, reference.sgd(model), range(3), 0.5, run=mean_over_ranks, ranks=ranks)
    reference.assert_equal_steps(steps, expected)


def own_rows(zero):
    model = family_model("olmoe")()
    engine = sennit.parallelize(model, reference.sgd(model), ep=3, zero=zero)
    start, stop = [(0, 4), (4, 4), (4, 5)][dist.get_rank()]
    return record(engine, [{key: value[start:stop] for key, value in ragged_batch(5, 8).items()}] * 2, local=True)


@pytest.mark.parametrize("zero", [1, 3])
def test_local_batches_of_four_rows_none_and_one(zero):
    expected = train_reference(family_model("olmoe"), [ragged_batch(5, 8)] * 2, {})
    reference.assert_equal_steps(on_ranks(own_rows, 3, zero)[1], expected)


def evaluate_and_predict(zero):
    model = family_model("granitemoe", attention_dropout=0.5)()
    engine = sennit.parallelize(model, reference.sgd(model), ep=2, zero=zero)
    return engine.evaluate(ragged_batch(3, 7)), engine.predict(ragged_batch(3, 7)), model.training


@pytest.mark.parametrize("zero", [1, 3])
def test_evaluate_and_predict_run_without_dropout(zero):
    model, batch = family_model("granitemoe", attention_dropout=0.5)().eval(), ragged_batch(3, 7)
    loss, aux_loss = reference.backward(model, batch)
    for report, logits, training in on_ranks(evaluate_and_predict, 4, zero):
        assert (report.loss, report.aux_loss) == pytest.approx((loss, aux_loss), rel=1e-5)
        assert report.tokens == (batch["labels"][:, 1:] != -100).sum()
        torch.testing.assert_close(logits, model(**batch).logits)
        assert training
