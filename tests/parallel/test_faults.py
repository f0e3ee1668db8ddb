"""Faults that users of other trainers have met, each under the routing or input that provokes it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import reference
import sennit
from families import BALANCED, awkward_batches, force_routing, ragged_batch, tiny_model
from harness import on_ranks
from parity import assert_parity, record


def starved(family="mixtral"):
    return force_routing(tiny_model(family), [0, 1])


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.sweep(7)
def test_all_tokens_go_to_one_rank(ep, zero):
    steps = assert_parity(partial(starved, "gpt_oss"), 4, ep=ep, zero=zero, micro_batch=1, clip=0.5)
    for name, gradient in steps[0].gradients.items():
        if ".experts." in name:
            assert gradient[:2].any() and not gradient[2:].any(), name


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_micro_batches_with_no_one_and_fifteen_labels(ranks):
    batch = ragged_batch(3, 16)
    batch |= {"attention_mask": torch.ones(3, 16, dtype=torch.long), "labels": batch["input_ids"].clone()}
    batch["labels"][0] = -100
    batch["labels"][1, 2:] = -100
    assert_parity(partial(tiny_model, "mixtral", **BALANCED), ranks, [batch], ep=ranks, micro_batch=1)


def step_on(batch, **options):
    model = tiny_model("qwen3_moe", **BALANCED)
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    return engine.forward_backward(batch), engine.full_gradients()


def test_a_batch_with_no_labels_at_all_gives_no_nan():
    batch = ragged_batch(3, 6)
    report, gradients = step_on(batch | {"labels": torch.full((3, 6), -100)}, balance="none")
    assert (report.loss, report.tokens) == (0, 0)
    assert not any(gradient.any() for gradient in gradients.values())


def test_more_padding_changes_no_loss_count_or_gradient():
    batch = ragged_batch(3, 7)
    padded = {key: F.pad(value, (0, 9), value=-100 if key == "labels" else 0) for key, value in batch.items()}
    (report, gradients), (longer, longer_gradients) = (
        on_ranks(partial(step_on, ep=2, micro_batch=2), 2, each)[0] for each in (batch, padded)
    )
    assert (longer.loss, longer.aux_loss) == pytest.approx((report.loss, report.aux_loss), rel=1e-5)
    assert longer.tokens_per_expert == report.tokens_per_expert
    reference.assert_equal_tensors(longer_gradients, gradients)


def counts_with_an_evaluation_in_between(options):
    model = tiny_model("mixtral", **BALANCED)
    engine = sennit.parallelize(model, reference.sgd(model), recompute=True, **options)
    engine.forward_backward(ragged_batch(3, 7))
    engine.evaluate(ragged_batch(4, 9))
    engine.forward_backward(ragged_batch(1, 5))
    return engine.update().tokens_per_expert


@pytest.mark.parametrize("options", [{"ep": 2}, {"ep": 2, "zero": 3}])
def test_load_is_counted_once(options):
    tokens = ragged_batch(3, 7)["attention_mask"].sum() + ragged_batch(1, 5)["attention_mask"].sum()
    for layers in on_ranks(counts_with_an_evaluation_in_between, 4, options):
        assert [sum(counts) for counts in layers] == [2 * tokens] * 2


def test_large_counts_stay_exact_in_bf16():
    model = tiny_model("mixtral", num_hidden_layers=1, num_experts_per_tok=1)
    choices = (torch.arange(81_800) >= 40_840).long()[:, None]
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: (inputs[0], choices, inputs[2]))
    engine = sennit.parallelize(model, reference.sgd(model), precision="bf16")
    ids = torch.ones(10_225, 8, dtype=torch.long)
    assert engine.evaluate({"input_ids": ids, "labels": ids}).tokens_per_expert[0][:3] == (40_840, 40_960, 0)


def tied_scores_with_dropout(recompute):
    model = tiny_model("mixtral", attention_dropout=0.3, **BALANCED)
    torch.nn.init.zeros_(model.model.layers[0].mlp.gate.weight)
    return record(sennit.parallelize(model, reference.sgd(model), ep=2, recompute=recompute), awkward_batches())


def test_recomputation_picks_the_same_experts():
    recomputed, kept = (on_ranks(tied_scores_with_dropout, 2, recompute)[0] for recompute in (True, False))
    reference.assert_equal_steps(recomputed, kept, tolerance=0)


def adamw_with_experts_that_starve(use_engine, **options):
    """One step with free routing, then two in which experts 2 to 7 get nothing."""
    model = tiny_model("mixtral")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    names = [name for name, _ in model.named_parameters()]
    engine = sennit.parallelize(model, optimizer, clip=0.5, **options) if use_engine else None
    for batch in awkward_batches():
        engine.step(batch) if engine else reference.train(model, optimizer, [batch], clip=0.5)
        force_routing(model, [0, 1])
    return {
        name: optimizer.state[weight] for name, weight in zip(names, optimizer.param_groups[0]["params"], strict=True)
    }


@pytest.mark.parametrize("zero", [1, 3])
def test_a_starved_experts_adamw_state_equals_one_process(zero):
    expected = adamw_with_experts_that_starve(False)
    ranks = on_ranks(partial(adamw_with_experts_that_starve, ep=2, zero=zero), 2, True)
    for moment in ("exp_avg", "exp_avg_sq"):
        joined = {name: torch.cat([rank[name][moment] for rank in ranks]) for name in expected}
        reference.assert_equal_tensors(joined, {name: state[moment] for name, state in expected.items()})
    assert {int(state["step"]) for rank in ranks for state in rank.values()} == {3}


def replicas_after_steps():
    model = tiny_model("qwen2_moe", **BALANCED)
    engine = sennit.parallelize(model, optimizer := torch.optim.AdamW(model.parameters()), ep=2, zero=0, clip=0.5)
    for batch in awkward_batches():
        engine.step(batch)
    return [weight.detach().clone() for weight in optimizer.param_groups[0]["params"]]


def test_replicas_stay_bit_equal():
    first, second, third, fourth = on_ranks(replicas_after_steps, 4)
    assert all(map(torch.equal, first + second, third + fourth))
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True) if a.ndim < 3)


def overflow_in_the_last_ranks_expert(options):
    model = tiny_model("mixtral")
    optimizer = torch.optim.AdamW(model.parameters())
    engine = sennit.parallelize(model, optimizer, **options)
    batch = ragged_batch(8, 12)
    while engine.step(batch).skipped:
        pass

    def snapshot():
        moments = [value.clone() for state in optimizer.state.values() for value in state.values()]
        return [*engine.full_parameters().values(), *moments]

    before, scale = snapshot(), engine.loss_scale
    engine.forward_backward(batch)
    if dist.get_rank() == dist.get_world_size() - 1:
        stores = engine._step.parallel.storage.trainable
        next(store for store in stores if "experts" in store.weight.name).gradient().view(-1)[0] = torch.inf
    report = engine.update()
    unchanged = all(map(torch.equal, before, snapshot()))
    return report.skipped, unchanged, engine.loss_scale / scale, engine.step(batch).skipped


@pytest.mark.parametrize(("precision", "ranks", "rescale"), [("fp16", 2, 0.5), ("fp16", 4, 0.5), ("fp32", 2, 1)])
def test_one_ranks_overflow_skips_the_step_on_all(precision, ranks, rescale):
    results = on_ranks(overflow_in_the_last_ranks_expert, ranks, {"ep": 2, "precision": precision})
    assert results == [(True, True, rescale, False)] * ranks


def test_a_skipped_step_says_so(caplog):
    model = tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model), loss_fn=lambda output, _: output.logits.sum() * torch.inf)
    assert engine.step(ragged_batch(2, 5)).skipped
    assert "not finite, so this step is skipped" in caplog.text
