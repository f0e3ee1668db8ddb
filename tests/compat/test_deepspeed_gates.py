import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from deepspeed_models import DETERMINED, HIDDEN, Net, load, mlp, whole_state
from harness import on_ranks
from sennit.compat.deepspeed import MoE, top1gating, top2gating, topkgating
from sennit.errors import LayoutError, OptionError

# The file says where its figures come from.
TABLES = json.loads(Path(__file__).with_name("gating_tables.json").read_text())["cases"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("case", TABLES)
def test_the_gating_tables(case, times):
    logits = torch.tensor(case["logits"]) * times
    _, weights, mask, counts = topkgating(logits, case["k"], 1, 1, bool(case["drop"]), None, case["drop"] or "probs")
    assert mask.shape == weights.shape == (*logits.shape, case["capacity"])
    assert mask.nonzero().tolist() == case["slots"]
    assert counts.sum() == case["k"] * len(logits)
    torch.testing.assert_close(weights.sum(dim=(1, 2)), torch.ones(len(logits)))


def test_top1_keeps_the_first_used_tokens_or_a_random_set():
    logits = torch.tensor([[1.0, 0.0]]).repeat(8, 1)
    aux_loss, weights, mask, counts = top1gating(logits, 0.5, 0, torch.tensor([0, 0, 1, 1, 1, 1, 1, 1]), use_rts=False)
    assert mask.nonzero().tolist() == [[2, 0, 0], [3, 0, 1]] and counts.tolist() == [6, 0]
    score = torch.tensor(1.0).sigmoid()
    torch.testing.assert_close((weights[2, 0, 0], aux_loss), (score, 2 * score * 6 / 8))
    assert top1gating(logits, 0.5, 3)[2].sum() == 3
    kept = torch.stack([top1gating(logits, 0.5, 0)[2].sum(dim=(1, 2)) for _ in range(400)])
    assert (kept.sum(dim=1) == 2).all() and (kept.float().mean(dim=0) - 0.25).abs().max() < 0.08


def test_noise_draws_experts_in_proportion_to_their_scores():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(4000, 1)
    counts = top1gating(logits, 0.001, 0, noisy_gate_policy="RSample")[3]
    torch.testing.assert_close(counts / 4000, logits[0].exp(), atol=0.03, rtol=0)
    torch.testing.assert_close(
        top2gating(logits, 0.001, 0)[3] / 4000, torch.tensor([1, 0.6, 0.3, 0.1]), atol=0.03, rtol=0
    )
    assert top2gating(logits, 0.001, 0, top2_2nd_expert_sampling=False)[3].tolist() == [4000, 4000, 0, 0]


def test_top2_drops_second_choices_first():
    logits = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
    _, weights, mask, _ = top2gating(logits, 0.5, 0)
    assert mask.nonzero().tolist() == [[0, 0, 0], [1, 1, 0]] and weights[mask].tolist() == [1, 1]


@pytest.mark.parametrize("policy", ["Jitter", "RSample"])
def test_a_layer_is_noisy_only_in_training(policy):
    layer, hidden = MoE(HIDDEN, mlp(), 4, noisy_gate_policy=policy, drop_tokens=False), torch.randn(32, HIDDEN)
    assert not torch.equal(layer(hidden)[0], layer(hidden)[0])
    assert torch.equal(layer.eval()(hidden)[0], layer(hidden)[0])


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_the_layer_equals_its_dense_masks(k, residual):
    options = {"k": k, "use_residual": residual, "capacity_factor": 0.7, **DETERMINED}
    layer, hidden = load(Net(**options), whole_state(**options)).sparse[0], torch.randn(2, 10, HIDDEN)
    tokens, inner = hidden.flatten(0, 1), layer.deepspeed_moe
    logits = inner.gate.wg(tokens)
    aux_loss, weights, mask, counts = {
        1: top1gating(logits, 0.7, 0, use_rts=False),
        2: top2gating(logits, 0.7, 0, top2_2nd_expert_sampling=False),
        3: topkgating(logits, 3, 0.7, 0),
    }[k]
    assert mask.sum() < k * len(tokens)
    outputs = torch.stack([expert(tokens) for expert in inner.experts.deepspeed_experts])
    expected = torch.einsum("tec,eth->th", weights, outputs)
    if residual:
        mix = layer.coefficient(tokens).softmax(dim=1)
        expected = mix[:, :1] * expected + mix[:, 1:] * layer.mlp(tokens)
    torch.testing.assert_close(layer(hidden), (expected.view_as(hidden), aux_loss, counts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 5}, "k=5 is more than the 4"),
        ({"capacity_factor": 0}, "capacity_factor=0"),
        ({"eval_capacity_factor": -1.0}, "eval_capacity_factor=-1"),
        ({"ep_size": 3}, "ep_size=3 does not divide"),
        ({"noisy_gate_policy": "Gauss"}, "Gauss"),
    ],
)
def test_a_bad_layer_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        MoE(HIDDEN, mlp(), 4, **options)


def test_bad_gate_calls_are_refused():
    logits = torch.randn(4, 2)
    for call, message in [
        (lambda: topkgating(logits, 3, 1, 0), "k=3"),
        (lambda: top2gating(logits[:, :1], 1, 0), "k=2"),
        (lambda: top1gating(logits, -1, 0), "capacity_factor=-1"),
        (lambda: topkgating(logits, 1, 1, 0, drop_policy="last"), "last"),
    ]:
        with pytest.raises(OptionError, match=message):
            call()


def test_a_layer_holds_only_its_ranks_experts_and_does_not_run_alone():
    layer = MoE(HIDDEN, nn.Linear(HIDDEN, HIDDEN, bias=False), num_experts=4, ep_size=2, min_capacity=0)
    experts = [f"deepspeed_moe.experts.deepspeed_experts.{index}.weight" for index in range(2)]
    assert list(layer.state_dict()) == ["deepspeed_moe.gate.wg.weight", *experts]
    with pytest.raises(LayoutError, match="set_deepspeed_parallelism"):
        layer(torch.randn(4, HIDDEN))


def count_collectives():
    tokens = (2, 10)[dist.get_rank()]
    logits = torch.tensor([[3.0, 2.0, 1.0, 0.0]]).repeat(tokens, 1)
    alone, _ = dist.new_subgroups(1)
    for group in (None, alone, dist.group.WORLD):
        is_shared, options = group is dist.group.WORLD, {"drop_tokens": False, "ep_group": group}
        for gate, first in ((top1gating, ()), (top2gating, ()), (topkgating, (3,))):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
                _, _, mask, counts = gate(logits, *first, 1, 0, **options)
            assert [call.kwargs for call in reduce.mock_calls] == [
                {"op": dist.ReduceOp.MAX, "group": group}
            ] * is_shared
            assert mask.shape == (tokens, 4, 10 if is_shared and gate is not top1gating else tokens)
            assert mask.sum() == counts.sum()

    hidden, outputs = torch.randn(tokens, HIDDEN), []
    for ep, exchanges in ((1, 0), (2, 2)):
        layer = load(Net(ep=(ep, ep), drop_tokens=False), whole_state()).sparse[0]
        layer.set_deepspeed_parallelism()
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            outputs.append(layer(hidden))
        assert exchange.call_count == exchanges
    torch.testing.assert_close(*outputs)


def test_collectives_with_2_and_10_tokens():
    on_ranks(count_collectives, 2)
