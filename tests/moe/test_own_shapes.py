"""Models that use the MoE layer in unusual ways equal one process, or are refused."""

import pytest
import torch
from torch import nn

import reference
import sennit
from harness import on_ranks
from own_models import HIDDEN, mlp
from sennit.moe import MoE, shard_experts


class AddsInPlace(nn.Module):
    def __init__(self, **experts):
        super().__init__()
        self.first, self.layers = nn.Linear(HIDDEN, HIDDEN), nn.ModuleList(MoE(HIDDEN, 4, **experts) for _ in range(2))

    def forward(self, features):
        hidden = self.first(features)
        for layer in self.layers:
            hidden = layer(hidden).output.add_(hidden)
        return hidden.square().mean()


def make(kind):
    torch.manual_seed(0)
    common = nn.Linear(HIDDEN, HIDDEN)
    experts = {"tied experts": lambda: nn.Sequential(common, mlp()), "nested": lambda: MoE(HIDDEN, 2, width=4)}
    model = AddsInPlace(width=8) if kind in ("fused", "tied stacks") else AddsInPlace(expert=experts.get(kind, mlp))
    if kind == "tied to a dense layer":
        model.first.bias = model.layers[0].experts[1][2].bias
    if kind == "tied stacks":
        model.layers[1].experts.down_proj = model.layers[0].experts.down_proj
    return model


def compare_gradients(kind, options):
    model, plain, features = make(kind), make(kind), torch.randn(4, 3, HIDDEN)
    engine = sennit.parallelize(model, reference.sgd(model), **options)
    engine.forward_backward({"features": features})
    plain(features).backward()
    torch.testing.assert_close(engine.full_gradients(), {name: p.grad for name, p in plain.named_parameters()})


@pytest.mark.parametrize("kind", ["fused", "modules"])
@pytest.mark.parametrize("ep", [1, 2])
def test_the_output_may_be_changed_in_place(kind, ep):
    on_ranks(compare_gradients, 2, kind, {"ep": ep, "zero": 3})


ENTANGLED = dict.fromkeys(["tied experts", "tied stacks", "tied to a dense layer"], "one parameter") | {
    "nested": "inside"
}


@pytest.mark.parametrize("kind", ENTANGLED)
def test_entangled_experts_train_while_every_rank_has_them_all(kind):
    on_ranks(compare_gradients, 2, kind, {"zero": 3})


def expect_refusals():
    for kind, message in ENTANGLED.items():
        for options in ({"ep": 2}, {"tp": 2}):
            with pytest.raises(sennit.ModelError, match=message):
                compare_gradients(kind, options)
        with pytest.raises(sennit.ModelError, match=message):
            shard_experts(make(kind))


def test_entangled_experts_are_not_shared_out():
    on_ranks(expect_refusals, 2)


@pytest.mark.parametrize("outputs", [1, HIDDEN - 1, HIDDEN + 1])
def test_an_expert_must_keep_the_shape(outputs):
    with pytest.raises(sennit.ModelError, match="must keep the shape"):
        MoE(HIDDEN, 4, expert=nn.Linear(HIDDEN, outputs))(torch.ones(3, HIDDEN))
