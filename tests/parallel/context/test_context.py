"""Context parallelism, and packed rows in which each document gets what it would alone."""

from functools import partial

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from families import MOE, awkward_batches, deep, if_installed, ragged_batch, tiny_model
from harness import on_ranks
from installed_families import sample_config
from packed import assert_documents_equal, each_alone, packed_batch, packed_batches
from parity import SCHEDULES, assert_parity, train_engine
from sennit.core.layout import divisors
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.context.plan import ContextPlan
from sennit.probe.shrink import seeded_model, shrink

WITH_MIXERS = ["qwen3_5_moe_text", "nemotron_h", "deepseek_v32", "jamba", "lfm2_moe", "glm_moe_dsa", "llama4_text"]


def small(family):
    return partial(seeded_model, shrink(sample_config(family), ep=2, tp=2, layers=2))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "deepseek_v3", "mixtral", "granitemoe"])
@pytest.mark.sweep(5)
def test_padded_rows_with_a_length_and_heads_that_cp_does_not_divide(family):
    assert_parity(deep(family, 2), 3, cp=3, ep=3 if family in MOE else 1, clip=0.5)


@pytest.mark.parametrize("options", [{"balance": "layer", "z_weight": 0.1}, {"precision": "bf16", "tp": 2}])
@pytest.mark.sweep(2)
def test_verify_knows_cp(options):
    verdict = sennit.verify(sample_config("qwen3_moe"), nproc=4, cp=2, ep=2, **options)
    assert verdict and "cp=2" in str(verdict), str(verdict)


@pytest.mark.slow
def test_more_ranks_than_heads_or_tokens():
    assert_parity(deep("qwen3_moe", 2), 6, [ragged_batch(2, 3), ragged_batch(3, 14)], cp=6, zero=3, recompute=True)


@pytest.mark.parametrize("cp", [2, 1])
@pytest.mark.parametrize("family", if_installed(*WITH_MIXERS))
@pytest.mark.sweep(15)
def test_mixers_start_afresh_at_each_document(family, cp):
    assert_documents_equal(small(family), cp, cp=cp, ep=cp, recompute=True)


@st.composite
def layouts(draw):
    pp, tp, cp, dp = draw(st.sampled_from([(2, 2, 2, 1), (2, 1, 2, 2), (1, 2, 2, 2), (2, 1, 4, 1), (1, 2, 4, 1)]))
    options = {
        **{"pp": pp, "tp": tp, "cp": cp, "ep": draw(st.sampled_from(divisors(8 // pp)[1:]))},
        "zero": draw(st.integers(0, 3)),
        "schedule": draw(st.sampled_from(SCHEDULES)),
        "order": draw(st.permutations(["pp", "dp", "cp", "tp"])),
        "recompute": draw(st.booleans()),
        "offload": draw(st.sampled_from([(), (), ("optimizer", "weights", "activations")])),
    }
    return deep(draw(st.sampled_from(list(MOE))), 4 if options["schedule"] == "interleaved" else 2), options


@pytest.mark.slow
@pytest.mark.parametrize("examples", [1, 10])
def test_drawn_layouts_of_all_five_kinds(examples):
    def assert_equal(drawn):
        model, options = drawn
        assert_parity(model, 8, awkward_batches()[:2], stand_in=True, clip=0.5, **options)
        assert_documents_equal(model, 8, **options)

    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_equal))()


def adapted():
    model = add_lora(tiny_model("qwen3_moe"), 4)
    for layer in (each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
        torch.nn.init.normal_(layer.lora_B["default"].weight, std=0.1)
    return model


@pytest.mark.parametrize("options", [{"cp": 2, "ep": 2}, {"pp": 2}, {"tp": 2}])
@pytest.mark.sweep(3)
def test_packed_rows_with_adapters(options):
    assert_documents_equal(adapted, 2, **options)


def counts_and_logits(cp):
    model = tiny_model("mixtral")
    engine, batch = sennit.parallelize(model, reference.sgd(model), cp=cp), packed_batches()[0]
    logits, report = engine.predict(batch)[batch["real_tokens"]], engine.step(batch)
    return logits, report.tokens, report.tokens_per_expert


def test_outputs_and_counts_are_those_of_whole_rows():
    (expected,), got = on_ranks(counts_and_logits, 1, 1), on_ranks(counts_and_logits, 2, 2)[1]
    torch.testing.assert_close(got[0], expected[0], rtol=1e-4, atol=1e-5)
    assert got[1:] == expected[1:] and sum(got[2][0]) == 2 * 53


def test_a_hand_written_loop_keeps_documents_apart():
    batch, stock, model = packed_batch((5, 7)), small("lfm2_moe")(), small("lfm2_moe")()
    engine = sennit.parallelize(model, reference.sgd(model))
    assert engine(**batch, use_cache=False).loss.item() == pytest.approx(each_alone(stock, batch)[0], rel=1e-5)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
@pytest.mark.sweep(2)
def test_long_rows_get_no_mask_and_no_map_of_scores(family):
    make, batch, largest = partial(tiny_model, family, max_position_embeddings=2048), ragged_batch(2, 1100), [0]
    batch["attention_mask"][0] = 1
    with torch.autograd.graph.saved_tensors_hooks(lambda each: largest.append(each.numel()) or each, lambda each: each):
        got = train_engine(make, [batch], {})
    assert max(largest) < 1100**2
    reference.assert_equal_steps(got, reference.train(model := make(), reference.sgd(model), [batch]))


def refusals():
    model, messages = tiny_model("mixtral"), []
    engine, batch = sennit.parallelize(model, reference.sgd(model), cp=2), ragged_batch(4, 9)
    left_padded = {key: value.flip(1) for key, value in batch.items()}
    for bad in (left_padded, batch | {"labels": batch["input_ids"]}):
        with pytest.raises(sennit.DataError) as error:
            engine.step(bad)
        messages.append(str(error.value))
    with pytest.raises(sennit.LayoutError, match="Use step"):
        engine(**batch)
    with pytest.raises(sennit.OptionError, match="loss_fn"):
        sennit.parallelize(other := tiny_model("mixtral"), reference.sgd(other), cp=2, loss_fn=print)
    with pytest.raises(sennit.ModelError, match="Linear: only transformers' own"):
        sennit.parallelize(own := torch.nn.Linear(2, 2), reference.sgd(own), cp=2)
    return messages


def test_what_cannot_be_shared_out_is_refused_on_every_rank():
    for left, labels in on_ranks(refusals, 2):
        assert "padding before" in left and "padding has labels" in labels


def test_a_block_that_mixes_tokens_itself_is_named(monkeypatch):
    model = tiny_model("mixtral", rms_norm_eps=2e-5)
    block = type(model.model.layers[0])
    monkeypatch.setattr(block, "forward", lambda *a, own=block.forward, **k: own(*a, **k).cumsum(1))
    with pytest.raises(sennit.ModelError, match=r"model\.layers\.0 mixes tokens"):
        ContextPlan(Blueprint(model, Options()), 2)
    with pytest.raises(sennit.DataError, match=r"leak.*model\.layers\.0"):
        sennit.parallelize(model, reference.sgd(model)).step(packed_batch((4, 5)))


@given(st.data())
def test_each_rank_is_in_one_group_along_each_axis(data):
    degrees = {axis: data.draw(st.integers(1, 3)) for axis in ("pp", "dp", "cp", "tp")}
    order = data.draw(st.permutations(["pp", "dp", "tp", *["cp"] * data.draw(st.booleans())]))
    ranks = degrees.pop("dp") * degrees["pp"] * degrees["cp"] * degrees["tp"]
    layout = sennit.Layout(ranks, order=order, **degrees)
    assert "cp" in order or layout.cp == 1 or layout.order.index("cp") == layout.order.index("dp") + 1
    for rank in range(ranks):
        expected = {other for peer in layout.group("dp", rank) for other in layout.group("cp", peer)}
        assert layout.group("dp_cp", rank) == sorted(expected) and len(expected) == layout.size("dp_cp")
