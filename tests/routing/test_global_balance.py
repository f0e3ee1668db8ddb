"""balance="global" gives the gradient of each layer's Switch loss on the whole batch, however that is cut."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import reference
import sennit
from collective_order import replay
from drawn_layouts import layouts
from families import awkward_batches, deep, tiny_config, tiny_model
from harness import on_ranks
from installed_families import sample_config
from parity import train_engine, train_on_stand_in
from sennit.probe.shrink import seeded_model, shrink
from sennit.verification.samples import ragged_batch, without_randomness

GLOBAL = {"balance": "global", "balance_weight": 0.5}


def by_the_formula(model, batch):
    """All rows in one pass. The mean over the layers of E * sum(share of the choices * mean probability)."""
    is_token, choices, logits = batch["attention_mask"].flatten() != 0, [], []
    blocks = [block for block in model.modules() if hasattr(block, "experts") and not hasattr(block, "self_attn")]
    hooks = [block.experts.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1])) for block in blocks]
    for router in (getattr(block, "gate", None) or block.router for block in blocks):
        hooks.append(
            router.register_forward_hook(
                lambda it, inputs, _: logits.append(
                    F.linear(inputs[0].flatten(0, -2), it.weight, getattr(it, "bias", None))
                )
            )
        )
    output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
    loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    terms = []
    for chosen, scores in zip(choices, logits, strict=True):
        counts = torch.bincount(chosen[is_token].flatten(), minlength=scores.shape[1])
        terms.append(len(counts) * (counts / counts.sum() * scores[is_token].softmax(1).mean(0)).sum())
    (loss + 0.5 * (term := torch.stack(terms).mean())).backward()
    for hook in hooks:
        hook.remove()
    return loss.item(), term.item()


def assert_equal(make_model, ranks, options, stand_in=False):
    train = train_on_stand_in if stand_in else train_engine
    results = on_ranks(train, ranks, make_model, awkward_batches(), options | GLOBAL)
    if stand_in:
        results, collectives = zip(*results, strict=True)
        assert replay(collectives) > 0
    model = make_model()
    reference.assert_equal_steps(
        results[-1], reference.train(model, reference.sgd(model), awkward_batches(), run=by_the_formula)
    )


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_drawn_layouts(examples):
    drawn = layouts(["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"])
    settings(max_examples=examples, phases=["generate"])(given(drawn)(lambda case: assert_equal(*case)))()


@pytest.mark.parametrize(
    ("ranks", "options", "stand_in"),
    [
        (2, {"ep": 2, "micro_batch": 1, "zero": 3}, True),
        (1, {}, False),
        (2, {"cp": 2, "ep": 2, "micro_batch": 2}, False),
        (3, {"micro_batch": 2, "zero": 2, "recompute": True}, False),
        (2, {"pp": 2, "zero": 3}, True),
        (2, {"ep": 2, "micro_batch": 1, "offload": ["weights", "activations"]}, False),
    ],
)
@pytest.mark.sweep(4)
def test_other_layouts(ranks, options, stand_in):
    assert_equal(deep("mixtral", 2), ranks, options, stand_in)


def test_the_pass_that_counts_ahead_draws_the_same_dropout():
    model = tiny_model("mixtral", attention_dropout=0.5).train()
    engine, seen = sennit.parallelize(model, reference.sgd(model), micro_batch=3, **GLOBAL), []
    model.model.layers[1].mlp.experts.register_forward_hook(lambda _, inputs, __: seen.append(inputs[1].clone()))
    engine.step(awkward_batches()[0])
    ahead, first, second = seen
    assert ahead.equal(second) and engine.micro_batch == 3


def test_it_needs_no_micro_batch_of_one_row_and_verify_knows_it():
    model = tiny_model("mixtral")
    assert sennit.parallelize(model, reference.sgd(model), **GLOBAL).micro_batch is None
    assert sennit.verify(tiny_config("mixtral"), nproc=2, ep=2, micro_batch=2, z_weight=0.1, **GLOBAL)


@pytest.mark.parametrize("family", ["longcat_flash", "zaya", "inkling2_loop_text"])
@pytest.mark.slow
def test_routers_with_outputs_past_the_experts_and_layers_that_run_twice(family):
    config, reports = shrink(sample_config(family), ep=2, tp=1, layers=2), []
    for balance in ("layer", "global"):
        model = without_randomness(seeded_model(config))
        engine = sennit.parallelize(model, reference.sgd(model), balance=balance, balance_weight=0.5, micro_batch=3)
        reports.append(engine.step(ragged_batch(3, 11, 100)))
    whole_batch_at_once, ours = ((report.aux_loss, report.grad_norm) for report in reports)
    assert ours == pytest.approx(whole_batch_at_once, rel=1e-5)
    assert sennit.verify(config, nproc=2, ep=2, micro_batch=1, **GLOBAL)
