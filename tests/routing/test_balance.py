"""Each balance mode, for Sennit's own layer and for stock models, against one process."""

from functools import partial

import pytest
import torch
import transformers

import reference
import sennit
from families import WITH_ROUTER_LOGITS, awkward_batches, ragged_batch, tiny_model
from harness import on_ranks
from own_models import OwnModel, backward_with_routers
from parity import train_engine

MODES = {
    "none": {"z_weight": 0.1},
    "model": {},
    "layer": {"balance_weight": 0.5, "z_weight": 0.1},
    "bias": {},
}


def assert_equal_to_one_process(make_model, ranks, balance, micro_batch, **layout):
    """`micro_batch` is what the objective must be cut into. The engine is not told."""
    model, objective = make_model(), {"balance": balance, **MODES[balance]}
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    run = partial(backward_with_routers, routers=routers, micro_batch=micro_batch, **objective)
    expected = reference.train(model, reference.sgd(model), awkward_batches(), 0.5, run)
    options = objective | layout | {"clip": 0.5, "bias_rate": 0.05}
    for steps in on_ranks(train_engine, ranks, make_model, awkward_batches(), options):
        reference.assert_equal_steps(steps, expected)


LAYOUTS = [
    (4, {"ep": 4, "zero": 0}),
    (4, {"ep": 2, "zero": 3, "recompute": True}),
    (4, {"ep": 2, "pp": 2, "zero": 2, "schedule": "zero-bubble"}),
    (4, {"tp": 2, "pp": 2}),
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
@pytest.mark.parametrize("balance", MODES)
@pytest.mark.sweep(5)
def test_an_own_model(balance, ranks, layout):
    assert_equal_to_one_process(OwnModel, ranks, balance, 1 if balance == "layer" else 5, **layout)


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS[1:3])
@pytest.mark.parametrize("own", [{"capacity_factor": 0.7}, {"own_term": 0.5}])
@pytest.mark.sweep(3)
def test_a_capacity_or_the_models_own_term_makes_micro_batches_of_one_row(own, ranks, layout):
    assert_equal_to_one_process(partial(OwnModel, **own), ranks, "model", 1, **layout)


@pytest.mark.parametrize("family", WITH_ROUTER_LOGITS)
@pytest.mark.sweep(3)
def test_the_layer_term_on_stock_models(family):
    assert_equal_to_one_process(partial(tiny_model, family), 2, "layer", 1, ep=2, recompute=True)


@pytest.mark.parametrize(("family", "layout"), [("deepseek_v3", {"ep": 2, "zero": 3}), ("glm4_moe", {"pp": 2})])
def test_the_selection_bias_of_stock_models(family, layout):
    assert_equal_to_one_process(partial(tiny_model, family, num_hidden_layers=3), 2, "bias", 5, **layout)


@pytest.mark.parametrize(
    ("family", "balance", "message"),
    [
        ("mixtral", "bias", "layers.0.mlp.experts has none.*export"),
        ("llama", "bias", "no MoE"),
        ("llama", "layer", "0 MoE"),
    ],
)
def test_a_mode_that_the_model_cannot_serve_is_refused(family, balance, message):
    model = tiny_model(family)
    with pytest.raises(sennit.ModelError, match=message):
        sennit.parallelize(model, reference.sgd(model), balance=balance)


def test_a_bias_of_seven_moves_by_a_thousandth_in_bf16_and_is_exported(tmp_path):
    model = tiny_model("deepseek_v3").bfloat16()
    model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(7.0)
    engine = sennit.parallelize(model, reference.sgd(model), balance="bias", precision="bf16")
    counts = torch.tensor(engine.step(ragged_batch(4, 9)).tokens_per_expert[0])
    engine.evaluate(ragged_batch(4, 9))
    engine.export(tmp_path, torch.bfloat16)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[1].mlp.gate
    expected = 7 + 0.001 * (counts.float().mean() - counts).sign()
    assert (expected != 7).any()
    assert torch.equal(exported.e_score_correction_bias, expected)


def test_large_counts_stay_distinct_in_bf16():
    model = OwnModel()
    engine = sennit.parallelize(model, reference.sgd(model), balance="bias", precision="bf16")
    before = model.blocks[1].moe.router.selection_bias.clone()
    choices = torch.tensor([0] * 40_840 + [1] * 40_960 + [2] * 40_900)[:, None]
    model.blocks[1].moe.router.register_forward_hook(lambda _, __, routed: routed._replace(top_k_index=choices))
    ids = torch.ones(1, len(choices)).long()
    engine.backward(engine(input_ids=ids, attention_mask=ids, labels=ids))
    assert engine.update().tokens_per_expert[1] == (40_840, 40_960, 40_900)
    assert torch.equal(model.blocks[1].moe.router.selection_bias, before + torch.tensor([1e-3, -1e-3, 0]))


def padded_and_not(balance):
    batch, results = ragged_batch(4, 9), []
    fills = {"input_ids": 5, "attention_mask": 0, "labels": -100}
    for extra in (0, 6):
        model = OwnModel(capacity_factor=0.8)
        engine = sennit.parallelize(model, reference.sgd(model), ep=2, balance=balance, z_weight=0.1, recompute=True)
        padded = {key: torch.nn.functional.pad(rows, (0, extra), value=fills[key]) for key, rows in batch.items()}
        engine.forward_backward(padded)
        engine.evaluate(padded)
        results.append((engine.full_gradients(), engine.update()))
    (gradients, report), (padded_gradients, padded_report) = results
    reference.assert_equal_tensors(padded_gradients, gradients)
    for name in ("loss", "aux_loss", "z_loss", "dropped"):
        assert getattr(padded_report, name) == pytest.approx(getattr(report, name), rel=1e-5)
    assert padded_report.tokens_per_expert == report.tokens_per_expert
    assert list(map(sum, report.tokens_per_expert)) == [k * batch["attention_mask"].sum() for k in (2, 1, 3)]
    assert 0 < report.dropped < 1 and report.z_loss > 0


@pytest.mark.parametrize("balance", ["layer", "bias"])
def test_padding_recomputation_and_evaluation_change_no_count_or_term(balance):
    on_ranks(padded_and_not, 2, balance)


def loop_by_hand():
    model, whole = OwnModel(own_term=0.5), OwnModel(own_term=0.5)
    engine = sennit.parallelize(model, reference.sgd(model), ep=2, zero=2)
    batches = [ragged_batch(2, 5 + rank, rank) for rank in range(4)]
    engine.backward(engine(**batches[engine.rank]))
    (sum(whole(**batch) for batch in batches) / 4).backward()
    reference.assert_equal_tensors(engine.full_gradients(), {name: p.grad for name, p in whole.named_parameters()})


def test_a_hand_written_loop():
    on_ranks(loop_by_hand, 4)
