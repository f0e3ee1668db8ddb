"""Sennit's MoE layer in one process, against a loop over tokens."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import sennit
from harness import on_ranks
from own_models import HIDDEN, mlp
from sennit.moe import MoE, shard_experts
from sennit.moe.routers import queue_places


def make(*args, **keywords):
    torch.manual_seed(0)
    return MoE(HIDDEN, *args, **keywords), torch.randn(2, 10, HIDDEN)


def run_expert(layer, expert, token):
    if isinstance(layer.experts, torch.nn.ModuleList):
        return layer.experts[expert](token)
    gate, up = (layer.experts.gate_up_proj[expert] @ token).chunk(2)
    return layer.experts.down_proj[expert] @ (F.silu(gate) * up)


@pytest.mark.parametrize("experts", [{"width": 8}, {"expert": mlp}])
@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_output_and_gradients(experts, scores, renormalize):
    layer, hidden = make(6, 2, **experts, scores=scores, renormalize=renormalize, shared_experts=2, residual=True)
    layer.router.selection_bias[3] = 0.2
    rows, counts = [], [0] * 6
    for token in hidden.flatten(0, 1):
        logits = layer.router.weight @ token
        rated = logits.softmax(0) if scores == "softmax" else logits.sigmoid()
        best = (rated + layer.router.selection_bias).argsort(descending=True)[:2]
        total = sum(run_expert(layer, e, token) * rated[e] for e in best) / (rated[best].sum() if renormalize else 1)
        total, mix = total + sum(shared(token) for shared in layer.shared_experts), layer.residual_mix(token).softmax(0)
        rows.append(total * mix[0] + layer.residual_expert(token) * mix[1])
        counts = [count + (expert in best) for expert, count in enumerate(counts)]
    output, _, tokens_per_expert = layer(hidden)
    expected = torch.stack(rows).view_as(hidden)
    torch.testing.assert_close(output, expected)
    assert tokens_per_expert.tolist() == counts
    ours, theirs = (torch.autograd.grad(each.square().sum(), list(layer.parameters())) for each in (output, expected))
    torch.testing.assert_close(ours, theirs)


def test_the_aux_loss_is_one_for_flat_scores_and_large_for_a_collapse():
    layer, hidden = make(4, 1, width=8)
    layer.router.weight.data.zero_()
    assert layer(hidden).aux_loss.item() == pytest.approx(1)
    layer.router.weight.data[0] = 10
    assert layer(hidden.abs()).aux_loss.item() == pytest.approx(4)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=30))
def test_queue_places(pairs):
    places = queue_places(*torch.tensor(pairs).T).tolist()
    for number, (expert, priority) in enumerate(pairs):
        ahead = [n for n, (e, p) in enumerate(pairs) if e == expert and (-p, n) < (-priority, number)]
        assert places[number] == len(ahead)


@pytest.mark.parametrize("drop", ["probability", "position", "random"])
@pytest.mark.parametrize(("factor", "least"), [(0.5, 0), (1.0, 0), (0.1, 4)])
def test_a_capacity_keeps_the_right_choices(drop, factor, least):
    layer, hidden = make(4, 2, width=8, capacity_factor=factor, min_capacity=least, drop=drop)
    logits, _, choices = layer.router(hidden.flatten(0, 1))
    capacity, is_in_order = max(least, math.ceil(factor * 20 * 2 / 4)), []
    for expert in range(4):
        wanting, kept = ((each == expert).any(dim=1).nonzero()[:, 0].tolist() for each in (choices % 4, choices))
        assert len(kept) == min(capacity, len(wanting))
        if drop == "probability":
            wanting.sort(key=lambda token: -logits.softmax(1)[token, expert])
        is_in_order.append(sorted(wanting[:capacity]) == kept)
    assert all(is_in_order) == (drop != "random")
    is_dropped = (choices >= 4).all(dim=1)
    assert drop == "random" or torch.equal(layer(hidden).output.flatten(0, 1).any(dim=1), ~is_dropped)


@pytest.mark.parametrize("sample_second", [False, True])
def test_a_choice_stays_within_the_best_groups(sample_second):
    layer, hidden = make(8, 3, width=8, groups=2, top_groups=1, sample_second=sample_second)
    logits, _, choices = layer.router(hidden.flatten(0, 1))
    best = logits.softmax(1).view(20, 2, 4).sort().values[..., 2:].sum(2).argmax(1)
    assert (choices // 4 == best[:, None]).all()


@pytest.mark.parametrize("noise", [{"jitter": 0.9}, {"noise": 1.0}, {"sample_second": True}])
def test_noise_acts_only_in_training(noise):
    (layer, hidden), (quiet, _) = make(8, width=8, **noise), make(8, width=8)
    assert not torch.equal(layer(hidden).tokens_per_expert, quiet(hidden).tokens_per_expert)
    assert torch.equal(layer.eval()(hidden).output, quiet(hidden).output)


def test_the_second_expert_is_drawn_in_proportion_to_its_score():
    layer, _ = make(3, width=8, sample_second=True)
    layer.router.weight.data = torch.tensor([0.6, 0.3, 0.1]).log()[:, None].expand(3, HIDDEN) / HIDDEN
    counts = layer(torch.ones(4000, HIDDEN)).tokens_per_expert / 4000
    assert counts.tolist() == pytest.approx([1, 0.75, 0.25], abs=0.03)


def test_routing_is_fp32_in_a_bf16_layer_and_under_autocast():
    layer, hidden = make(8, width=8)
    with torch.autocast("cpu"):
        assert layer.router(hidden[0]).logits.dtype == torch.float32
    assert layer.bfloat16().router(hidden[0].bfloat16()).top_k_weights.dtype == torch.float32
    assert layer(hidden.bfloat16()).output.dtype == torch.bfloat16


@pytest.mark.parametrize("experts", [{"width": 8}, {"expert": mlp()}])
def test_no_tokens(experts):
    layer, hidden = make(4, **experts, capacity_factor=1.0)
    output, aux_loss, counts = layer(hidden[:0])
    assert output.shape == (0, 10, HIDDEN) and aux_loss == 0 and not counts.any()


def shard_a_layer():
    (layer, hidden), (whole, _) = make(4, expert=mlp), make(4, expert=mlp)
    shard_experts(layer)
    torch.testing.assert_close(layer(hidden), whole(hidden))
    return {name.split(".")[0] for name, _ in layer.experts.named_parameters()}


def test_shard_experts_on_a_layer_of_modules():
    assert on_ranks(shard_a_layer, 3) == [{"0", "1"}, {"2"}, {"3"}]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"k": 5}, "k=5 is more than the 4 experts"),
        ({"capacity_factor": 0}, "capacity_factor=0 must be a number above 0"),
        ({"capacity_factor": -1.0}, "above 0"),
        ({"groups": 3}, "does not divide"),
        ({"groups": 4, "top_groups": 1}, "top_groups=1 must be a whole number, 2 or more"),
        ({"capacity": 2}, "nearest is '.*capacity"),
        ({"expert": mlp}, "either width"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(sennit.OptionError, match=message):
        MoE(HIDDEN, 4, width=8, **keywords)
